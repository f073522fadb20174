"""Megatron-LM's flags that set nothing here, from 23.06 to Core 0.21, each with the reason.

A flag in NO_EFFECT is accepted and named in a notice. A flag in REFUSED ends the command.
`--flag` is a switch and `--flag=` takes values. A refused `--flag=0` is accepted at that value.
A flag that would change the trained model, or that asks for a guard which a run here lacks, is
never ignored. `refusals.py` refuses those of NO_EFFECT that would change it beside another flag.
"""

from megatron_lite.arguments.flags import tokenizer
from megatron_lite.arguments.foreign import foreign_flags

NO_EFFECT = {
    "it tunes Megatron's kernels, memory or communication": """
        --DDP-impl= --activation-offload-fraction= --attention-backend= --attention-cp-layout=
        --batch-invariant-backend= --batch-invariant-collective= --batch-invariant-mode
        --batch-invariant-peer-tp-size= --cp-comm-type= --cpu-offloading-retain-pinned-cpu-buffers
        --create-all-gather-group --create-separate-param-all-gather-groups
        --cross-entropy-fusion-impl= --cuda-graph-pair-hybrid-layers
        --cuda-graph-thd-max-packed-sequences= --ddp-average-in-collective --ddp-bucket-size=
        --ddp-num-buckets= --ddp-pad-buckets-for-high-nccl-busbw --defer-embedding-wgrad-compute
        --delay-offload-until-cuda-graph --delay-wgrad-compute
        --delta-offload-bytes-across-pp-ranks= --disable-align-grad-reduce
        --disable-async-tensor-model-parallel-allreduce --disable-check-optimizer-step-success
        --disable-clone-scatter-output-in-embedding --disable-gloo-process-groups
        --disable-jit-fuser --disable-mamba-mem-eff-path --disable-manual-gc-eval --disable-msc
        --disable-symmetric-registration
        --disable-tp-comm-bulk-dgrad --disable-tp-comm-bulk-wgrad --disable-tp-comm-overlap-ag
        --disable-tp-comm-overlap-rs --disable-tp-comm-split-ag --disable-tp-comm-split-rs
        --distribute-saved-activations --dynamic-context-parallel --empty-unused-memory-level=
        --enable-experimental --enable-msc --eval-empty-cuda-cache
        --exit-signal-handler-for-dataloader --export-force-local-attention
        --fine-grained-offloading-buffer-size-gib= --fine-grained-offloading-max-inflight-offloads=
        --fused-residual-rmsnorm --gdn-conv-pad-alignment= --gdn-gated-output-norm-fusion
        --gdn-kernel-backend= --gdn-pre-gated-delta-rule-fusion
        --hierarchical-context-parallel-sizes= --high-priority-stream-groups=
        --hybrid-context-parallel --layer-wise-param-layout= --lazy-mpu-init= --linear-cp-layout=
        --linear-cp-mode= --local-rank= --local_rank= --mamba-kernel-backend= --manual-gc
        --manual-gc-interval= --max-seq-length-per-sample=
        --microbatch-group-size-per-virtual-pipeline-stage= --min-dynamic-context-parallel-size=
        --mlp-chunks-for-training= --muon-no-concurrent-groups --muon-ns-batch-size= --muon-use-syrk
        --nccl-communicator-config-path= --no-align-grad-reduce --no-align-param-gather
        --no-async-tensor-model-parallel-allreduce --no-bias-dropout-fusion --no-bias-swiglu-fusion
        --no-check-optimizer-step-success --no-clone-scatter-output-in-embedding
        --no-contiguous-buffers-in-local-ddp --no-gradient-accumulation-fusion
        --no-gradient-reduce-div-fusion --no-manual-gc-eval --no-masked-softmax-fusion
        --no-overlap-p2p-communication --no-persist-layer-norm --no-rope-fusion
        --no-scatter-gather-tensors-in-pipeline --no-tp-comm-bulk-dgrad --no-tp-comm-bulk-wgrad
        --no-tp-comm-overlap-ag --no-tp-comm-overlap-rs --no-tp-comm-split-ag --no-tp-comm-split-rs
        --no-use-layer-wise-param-layout --pad-packed-seq-alignment=
        --pipeline-model-parallel-comm-backend= --rmsnorm-impl= --sharp-enabled-group=
        --skip-sync-grad-norm-across-mp --symmetric-ar-type= --te-rng-tracker
        --tp-comm-bootstrap-backend= --tp-comm-overlap --tp-comm-overlap-cfg=
        --tp-comm-overlap-rs-dgrad --train-sync-interval= --transformer-impl=
        --triton-autotune-block-sizes= --triton-autotune-chaos --triton-autotune-config-invariant=
        --triton-autotune-enumerate-autotuners --triton-autotune-mode= --triton-autotune-modules=
        --triton-autotune-on-miss= --triton-autotune-record-path= --triton-autotune-table-path=
        --triton-autotune-verify-every= --triton-autotune-verify-strict
        --use-fused-weighted-squared-relu --use-grouped-gemm-for-dense-mlp --use-kitchen-attention
        --use-legacy-models --use-mcore-models --use-nccl-ub --use-ring-exchange-p2p --use-sharp
        --use-tp-pp-dp-mapping --use-transformer-engine-op-fuser --wgrad-deferral-limit=
    """,
    "it tunes how Megatron moves, multiplies or caches for experts and latent attention": """
        --cache-mla-latents --disable-moe-grouped-gemm --disable-moe-router-aux-loss-fusion
        --ep-overlap-early-attn-memory-release --high-priority-a2a-comm-stream
        --mla-down-proj-fusion --moe-deepep-num-sms= --moe-enable-deepep --moe-enable-routing-replay
        --moe-ep-invariant-combine --moe-extended-tp --moe-flex-dispatcher-backend=
        --moe-flex-dispatcher-num-sms= --moe-grouped-gemm --moe-hybridep-num-blocks-permute=
        --moe-hybridep-num-blocks-unpermute= --moe-hybridep-num-sms-preprocessing=
        --moe-hybridep-num-sms= --moe-hybridep-pad-uneven-dispatch-inputs
        --moe-hybridep-routing-map-mode= --moe-megakernel-backend-config= --moe-megakernel-backend=
        --moe-mlp-glu-interleave-size= --moe-ncclep-zero-copy --moe-pad-expert-input-to-capacity
        --moe-pad-experts-for-cuda-graph-inference --moe-paged-stash
        --moe-paged-stash-buffer-size-factor-cpu= --moe-paged-stash-buffer-size-factor-cuda=
        --moe-paged-stash-page-size= --moe-permute-fusion --moe-permute-fusion-into-hybridep
        --moe-router-aux-loss-fusion --moe-router-fusion --moe-router-padding-for-fp8
        --moe-router-padding-for-quantization --moe-shared-expert-glu-interleave-size=
        --moe-shared-expert-overlap --moe-single-grouped-bias --moe-single-grouped-weight
        --moe-token-dispatcher-type= --moe-use-grouped-tensor --moe-use-legacy-grouped-gemm
        --moe-virtual-expert-load-balance --no-moe-grouped-gemm --no-moe-router-aux-loss-fusion
        --overlap-dispatch-backward-with-experts-wgrad --overlap-moe-expert-parallel-comm
        --use-grouped-gemm-for-shared-expert
    """,
    "it tunes Megatron's own way of sharding parameters": """
        --disable-strict-fsdp-dtensor-load --enable-full-sharding-in-hsdp
        --expert-data-parallel-sharding-strategy= --expert-num-distributed-optimizer-instances=
        --expert-outer-dp-sharding-strategy= --fsdp-db-use-persist-buf-on-alloc-fail
        --fsdp-double-buffer --fsdp-manual-registration --hfsdp-param-gather-overlap
        --megatron-fsdp-enable-fine-grained-param-gather --megatron-fsdp-max-pool-double-buffer
        --megatron-fsdp-version= --no-megatron-fsdp-padded-shards --no-strict-fsdp-dtensor-load
        --outer-dp-sharding-strategy= --overlap-outer-communication
        --suggested-communication-unit-size=
    """,
    "an operand is scaled by its current values and rounded to FP8 for each product": """
        --fp8-amax-compute-algo= --fp8-amax-history-len= --fp8-interval= --fp8-margin=
        --fp8-param-gather --keep-fp8-transpose-cache
    """,
    "sums, gradients, master weights and softmax are always in fp32": """
        --accumulate-allreduce-grads-in-fp32 --apply-query-key-layer-scaling
        --attention-softmax-in-fp32 --disable-bf16-reduced-precision-matmul --fp16-lm-cross-entropy
        --load-main-params-from-ckpt --main-grads-dtype= --main-params-dtype=
        --mamba-training-ssm-states-dtype=
        --megatron-fsdp-grad-comm-dtype= --megatron-fsdp-main-grads-dtype=
        --megatron-fsdp-main-params-dtype= --no-query-key-layer-scaling
    """,
    "it tunes a feature that is off here, and refused when asked for": """
        --adlr-autoresume-interval= --calc-ft-timeouts --disable-dsa-indexer-rotate-activation
        --disable-dsa-indexer-scoring-relu --dsa-indexer-head-dim=
        --dsa-indexer-k-norm-epsilon= --dsa-indexer-k-norm-fp32 --dsa-indexer-loss-coeff=
        --dsa-indexer-n-heads= --dsa-indexer-rope-interleaved --dsa-indexer-skip-topk-offset=
        --dsa-indexer-topk-freq= --dsa-indexer-topk= --dsa-indexer-use-sparse-loss
        --dsa-kernel-backend= --error-injection-type= --fault-injector-delay-start-iteration=
        --fault-injector-fault-delay= --fault-injector-fault-probabilities=
        --fault-injector-fault-types= --fault-injector-mtti-seconds=
        --fault-injector-offset-seconds= --fault-injector-seed= --fim-eod-token=
        --fim-fragment-rate= --fim-middle-token= --fim-no-prefix= --fim-pad-token=
        --fim-prefix-token= --fim-rate= --fim-split-sample= --fim-spm-rate= --fim-suffix-token=
        --fp4-quantizer-factory= --fp4-recipe= --fp8-quantizer-factory= --ft-num-warmup-iters=
        --gdp-cutedsl-kernel --gdp-num-chunk-states-to-recompute= --gdp-num-householder=
        --gtp-expert-remat-nccl-ub --gtp-remat-nccl-ub --gtp-remat-opt-in-modules=
        --gtp-remat-reduce-scatter-with-fp32-accumulation --inprocess-active-world-size=
        --inprocess-barrier-timeout= --inprocess-completion-timeout= --inprocess-empty-cuda-cache
        --inprocess-granularity= --inprocess-hard-timeout= --inprocess-heartbeat-interval=
        --inprocess-heartbeat-timeout= --inprocess-last-call-wait= --inprocess-max-iterations=
        --inprocess-monitor-process-interval= --inprocess-monitor-thread-interval=
        --inprocess-progress-watchdog-interval= --inprocess-soft-timeout=
        --inprocess-termination-grace-time= --kitchen-attention-backend=
        --lion-beta1= --lion-beta2= --logits-load-decode-threads=
        --logits-load-ignore-errors --logits-load-kd-loss-alpha= --logits-load-msc-prefetch-depth=
        --logits-load-prefetch-factor= --logits-save-dtype= --logits-save-top-k=
        --logits-save-top-p-min-k= --logits-save-top-p=
        --max-seqlen-per-dp-cp-rank= --mhc-init-gating-factor= --mhc-num-residual-streams=
        --mhc-recompute-layer-num= --mhc-sinkhorn-iterations= --min-offloaded-tensor-size=
        --moe-router-quantile-balancing-ema= --mrope-section= --no-dsa-indexer-rotate-activation
        --no-dsa-indexer-scoring-relu --no-pin-cpu-grads --no-pin-cpu-params
        --non-persistent-global-ckpt-dir= --non-persistent-local-ckpt-algo=
        --non-persistent-local-ckpt-dir= --offload-modules= --optimizer-offload-fraction=
        --overlap-cpu-optimizer-d2h-h2d
        --relative-attention-max-distance= --relative-attention-num-buckets= --replication-factor=
        --replication-jump= --reuse-grad-buf-for-mxfp8-param-ag
        --rl-inference-expert-tensor-model-parallel-size= --sgd-momentum=
        --use-torch-optimizer-for-cpu-offload
        --activation-func-tanh-clamp-scale-linear= --attention-latent-norm-epsilon=
        --cross-entropy-mxfp8-grad --csa-compress-ratios= --csa-compress-rotary-base=
        --csa-dense-mode --csa-window-size= --disable-dsa-indexer-kpool-always-select-tail
        --disable-dsa-indexer-qk-proj-use-quantization
        --disable-dsa-indexer-weights-proj-use-quantization --disable-mhc-learned-output-contract
        --dsa-fwd-use-dense-attn --dsa-indexer-kpool-always-select-tail
        --dsa-indexer-kpool-use-quantization --dsa-indexer-kpool= --dsa-indexer-mode=
        --dsa-indexer-qk-proj-use-quantization --dsa-indexer-weights-proj-output-dtype=
        --dsa-indexer-weights-proj-use-quantization --dsa-reset-indexer-on-load --gdp-g-clamp-value=
        --logits-load-ignore-hash --mhc-fused-backend= --mhc-keep-mappings-in-fp32
        --mhc-learned-output-contract --mhc-norm-eps-inside-sqrt
        --mhc-recompute-attn-cuda-graph-split --moe-router-qb-num-bins=
        --moe-router-quantile-balancing-estimation-scope= --moe-shortcut-disable-mtp
        --moe-shortcut-parallel --moe-shortcut-post-norm --mtp-kd-logit-temperature=
        --mtp-kd-loss-scale= --no-dsa-indexer-kpool-always-select-tail
        --no-dsa-indexer-qk-proj-use-quantization --no-dsa-indexer-weights-proj-use-quantization
        --no-mhc-learned-output-contract --output-projection-groups= --output-projection-lora-rank=
        --residual-stream-recompute-num-layers= --step-lr-rescale-warmup-samples=
        --tensor-parallel-num-sequence-shards= --use-fused-mhc --varlen-mock-dataset-config-json=
        --varlen-sbhd-validation --wide-residual-learned-retention --wide-residual-retention-init=
        --wide-residual-retention-max-forget= --wide-residual-streamwise-sigmoid-init-scale=
    """,
    "this is always how it works here": """
        --calculate-per-token-loss --check-optimizer-step-success --cross-entropy-loss-fusion
        --ddp-param-name-patterns-for-fp32-local-accumulation=
        --ddp-reduce-scatter-with-fp32-accumulation --external-gpu-device-mapping
        --init-model-with-meta-device --log-batch-size-to-tensorboard --mtp-loss-early-backward
        --mup-width-mult= --no-create-attention-mask-in-dataloader --no-load-rng --no-mmap-bin-files
        --no-save-rng --overlap-grad-reduce --overlap-p2p-communication
        --overlap-p2p-communication-warmup-flush --overlap-param-gather
        --overlap-param-gather-with-optimizer-step --use-cpu-initialization --use-flash-attn
        --use-pytorch-profiler --verify-integrity --yarn-correction-range-round-to-int
    """,
    "it asks for logs that are not kept here": """
        --app-tag-run-name= --app-tag-run-version= --config-logger-dir=
        --disable-flight-recorder-dump-on-timeout --disable-flight-recorder-extra-dump-on-exec
        --disable-flight-recorder-include-only-active --disable-straggler-on-startup
        --dump-param-to-param-group-map= --flight-recorder-dump-path=
        --flight-recorder-include-stack-trace --flight-recorder-trace-buffer-size=
        --log-device-memory-used --log-energy --log-memory-interval=
        --log-num-zeros-in-grad --log-progress --logging-level= --memory-snapshot-path=
        --moe-routing-trace-capture-hidden-states --moe-routing-trace-capture-logits
        --moe-routing-trace-dump-weights --moe-routing-trace-max-training-iters=
        --moe-routing-trace-path= --no-barrier-with-level-1-timing
        --no-flight-recorder-dump-on-timeout --no-flight-recorder-extra-dump-on-exec
        --no-flight-recorder-include-only-active --no-log-learnig-rate-to-tensorboard
        --no-one-logger --nvtx-ranges --one-logger-async --one-logger-project=
        --one-logger-run-name= --otel-enabled --otel-service-name= --otel-span-groups=
        --pytorch-profiler-collect-callstack --pytorch-profiler-collect-chakra
        --pytorch-profiler-collect-shapes --record-memory-history --record-shapes
        --run-workload-inspector-server --straggler-ctrlr-port= --tensorboard-queue-size=
        --timing-log-level= --timing-log-option=
        --sft-loss-log-mode= --tensor-metrics=
    """,
    "checkpoints have one format, which any layout loads": """
        --async-ckpt-cpu-priority= --async-ckpt-io-priority= --async-ckpt-use-cpu-shm
        --async-strategy= --async-write-results-mp-mode= --auto-detect-ckpt-format
        --ckpt-assume-constant-structure --ckpt-convert-update-legacy-dist-opt-format
        --ckpt-drop-redundant-extra-state --ckpt-format= --ckpt-fully-parallel-load
        --ckpt-fully-parallel-load-exchange-algo= --ckpt-fully-parallel-load-per-rank-objects
        --ckpt-fully-parallel-load-process-group= --ckpt-fully-parallel-save
        --ckpt-fully-parallel-save-process-group= --ckpt-pg-tensors-cache-create
        --ckpt-pg-tensors-cache-path= --disable-ckpt-fully-parallel-save
        --disable-ckpt-load-validate-sharding-integrity --disable-save-tokenizer-assets
        --disable-use-tokenizer-model-from-checkpoint-args --dist-ckpt-format=
        --dist-ckpt-optim-fully-reshardable --dist-ckpt-save-pre-mcore-014 --dist-ckpt-strictness=
        --dist-ckpt-workers= --distrib-optim-fully-reshardable-mem-efficient
        --no-ckpt-fully-parallel-save --no-ckpt-load-validate-sharding-integrity
        --no-save-tokenizer-assets --no-use-tokenizer-model-from-checkpoint-args
        --stream-ckpt-dequant --use-dist-ckpt --use-persistent-ckpt-worker
    """,
    "it is the default": "--data-sharding",
    "nothing is moved to the host, so the run needs more of the GPU's memory than in Megatron": """
        --cpu-offloading-num-layers=0 --fine-grained-activation-offloading --optimizer-cpu-offload
    """,
    "one timeout holds for all steps": "--distributed-timeout-seconds-after-init=",
    "weights that are loaded are never drawn first": "--no-initialization",
    "it is for another of Megatron's models or tasks": """
        --bert-embedder-type= --bert-no-binary-head --biencoder-projection-dim=
        --biencoder-shared-query-context-model --block-data-path= --classes-fraction=
        --coordinator-host= --data-per-class-fraction= --decode-only-cuda-graphs
        --dino-bottleneck-size= --dino-freeze-last-layer= --dino-head-hidden-size=
        --dino-local-crops-number= --dino-local-img-size= --dino-norm-last-layer
        --dino-teacher-temp= --dino-warmup-teacher-temp-epochs= --dino-warmup-teacher-temp=
        --disable-chunked-prefill --disagg-kv-transport-backend= --embedding-path=
        --enable-chunked-prefill --evidence-data-path= --flash-decode --grpo-clamp-eps-lower=
        --grpo-clamp-eps-upper= --grpo-entropy-term-weight= --grpo-filter-groups-with-same-reward
        --grpo-group-size= --grpo-iterations= --grpo-kl-beta= --grpo-prompts-per-step=
        --head-lr-mult= --host= --ict-head-size= --img-h= --img-w= --indexer-batch-size=
        --indexer-log-interval= --inference-batch-times-seqlen-threshold=
        --inference-coordinator-port= --inference-cuda-graph-all-prefills
        --inference-cuda-graph-max-tokens= --inference-cuda-graph-scope=
        --inference-disable-ep-consensus --inference-disable-triton-nvls-kernels
        --inference-dynamic-batching --inference-dynamic-batching-allow-stale-multimodal-embeddings
        --inference-dynamic-batching-async-sched-mode= --inference-dynamic-batching-block-size=
        --inference-dynamic-batching-buffer-size-gb=
        --inference-dynamic-batching-cuda-graph-max-tokens=
        --inference-dynamic-batching-cuda-graph-mixed-prefill-count=
        --inference-dynamic-batching-cuda-graph-sizing-distribution=
        --inference-dynamic-batching-logprobs-mode= --inference-dynamic-batching-mamba-memory-ratio=
        --inference-dynamic-batching-max-requests= --inference-dynamic-batching-max-tokens=
        --inference-dynamic-batching-media-cache-coordinator-policy=
        --inference-dynamic-batching-media-cache-routing-weight=
        --inference-dynamic-batching-num-cuda-graphs=
        --inference-dynamic-batching-paused-buffer-size-gb=
        --inference-dynamic-batching-prefix-cache-ttl-seconds=
        --inference-dynamic-batching-prefix-caching
        --inference-dynamic-batching-prefix-caching-coordinator-policy=
        --inference-dynamic-batching-prefix-caching-eviction-policy=
        --inference-dynamic-batching-prefix-caching-mamba-gb=
        --inference-dynamic-batching-prefix-caching-routing-alpha=
        --inference-dynamic-batching-sampling-backend=
        --inference-dynamic-batching-track-generated-token-events
        --inference-dynamic-batching-track-paused-request-events
        --inference-dynamic-batching-unified-memory-level=
        --inference-dynamic-batching-vision-embedding-cache-max-bytes=
        --inference-flashinfer-mxfp8-token-capacity= --inference-fuse-tp-communication
        --inference-gc-mode= --inference-grouped-gemm-backend= --inference-kv-cache-management-mode=
        --inference-logging-step-interval= --inference-max-batch-size= --inference-max-requests=
        --inference-max-seq-length= --inference-moe-disable-fused-quant-kernels
        --inference-moe-nvfp4-recipe= --inference-moe-router-backend=
        --inference-moe-token-dispatcher-type= --inference-rng-tracker --inference-shards=
        --inference-shortcut-moe-overlap --inference-static-kv-memory-pointers
        --inference-text-gen-server-logging --inference-use-synchronous-zmq-collectives
        --inference-wandb-logging --iter-per-epoch= --langrl-env-config= --langrl-external-server
        --langrl-inference-server-conversation-template= --langrl-inference-server-type=
        --mamba-inference-conv-states-dtype= --mamba-inference-ssm-states-dtype=
        --mamba-replay-buffer-len= --mamba-replay-ssm --mask-factor= --mask-prob= --mask-type=
        --max-tokens-to-oom= --mlp-chunks-for-prefill= --nccl-all-reduce-for-prefill
        --no-inference-disable-ep-consensus --no-inference-dynamic-batching-prefix-caching
        --no-inference-shortcut-moe-overlap --no-inference-static-kv-memory-pointers
        --no-inference-text-gen-server-logging --no-inference-use-synchronous-zmq-collectives
        --no-inference-wandb-logging --no-langrl-external-server
        --no-rl-inference-logprobs-is-correction --no-rl-offload-inference-model-weights
        --no-rl-offload-inference-model-weights-when-idle --no-rl-offload-kv-cache-during-training
        --no-rl-partial-rollouts --no-rl-persist-cuda-graphs --no-rl-remove-kv-cache-during-training
        --no-rl-reset-cuda-graphs --no-rl-skip-bos-token --no-rl-training-cuda-graphs
        --no-rl-use-sequence-packing --no-rl-verify-model-weights-swap --num-channels=
        --num-classes= --num-speculative-tokens= --output-bert-embeddings --patch-dim=
        --query-in-block-prob= --refit-execution-batch-bytes= --refit-method=
        --retriever-report-topk-accuracies= --retriever-score-scaling --retriever-seq-length=
        --retro-cyclic-train-iters= --retro-encoder-attention-dropout=
        --retro-encoder-hidden-dropout= --retro-encoder-layers= --retro-num-neighbors=
        --retro-num-retrieved-chunks= --retro-return-doc-ids --retro-workdir=
        --rl-consumption-granularity= --rl-default-temperature= --rl-default-top-k=
        --rl-default-top-p= --rl-durable-rollout-bank --rl-generation-lag=
        --rl-importance-sampling-truncation-coef= --rl-inference-expert-model-parallel-size=
        --rl-inference-logprobs-is-correction --rl-inference-model-unified-memory-level=
        --rl-inference-parsers= --rl-inference-pipeline-model-parallel-size=
        --rl-inference-tensor-model-parallel-size= --rl-kv-cache-management-mode=
        --rl-max-inflight-requests= --rl-offload-inference-model-weights
        --rl-offload-inference-model-weights-when-idle --rl-offload-kv-cache-during-training
        --rl-offload-optimizer-during-inference --rl-parallel-generation-tasks=
        --rl-partial-rollouts --rl-persist-cuda-graphs --rl-profile --rl-profile-dir=
        --rl-prompts-per-eval= --rl-remove-kv-cache-during-training --rl-reset-cuda-graphs
        --rl-rollout-bank-dir= --rl-rollout-bank-max-bytes= --rl-rollout-only
        --rl-sequence-packing-algo= --rl-sequence-packing-max-sequences-per-bin= --rl-skip-bos-token
        --rl-submission-granularity= --rl-training-cuda-graphs --rl-use-sequence-packing
        --rl-verify-model-weights-swap --sample-rate= --short-seq-prob= --swin-backbone-type=
        --titles-data-path= --use-legacy-static-engine --use-one-sent-docs
        --use-same-sampling-seed-across-dp-ranks --vision-backbone-type= --vision-pretraining-type=
    """,
    "it tunes Megatron's data loader": """
        --data-impl= --dataloader-defer-npy-index-mmap --dataloader-fast-cache-load
        --disable-persistent-workers --disable-pin-memory --mmap-warmup --no-persistent-workers
        --no-pin-memory --num-dataset-builder-threads= --num-workers= --object-storage-cache-path=
        --per-dataset-sequences-path= --persistent-workers --pin-memory
    """,
}

NOT_BUILT = "this variant of the model is not built"
REFUSED = {
    "its default format has a loss on every token, and --sft has one on the answers alone": """
        --sft-tokenizer-prompt-format=nemotron-h-aligned|nemotron-nano-v2|identity
    """,
    NOT_BUILT: """
        --activation-func-tanh-clamp-scale= --apply-residual-connection-post-layernorm
        --attn-logit-softcapping= --enable-mhc-connections
        --heterogeneous-layers-config-encoded-json= --heterogeneous-layers-config-path=
        --moe-num-hash-layers=0 --moe-shortcut-connection --moe-use-norm-before-up-proj
        --mtp-detach-heads --mtp-hsm --mtp-standalone --mtp-use-repeated-layer --onnx-safe=
        --qk-l2-norm --wide-residual=
    """,
    "this guard of a run is not built; see docs/long-runs.md for those that are": """
        --adlr-autoresume --enable-ft-package --error-injection-rate=0 --fault-injector-num-ranks=
        --fault-injector-ranks= --gpu-sniff-test-interval= --inprocess-restart
        --non-persistent-ckpt-type= --non-persistent-save-interval= --replication --test-mode
    """,
    "experts are routed by their scores, and dropped by --moe-expert-capacity-factor alone": """
        --moe-expert-rank-capacity-factor= --moe-router-force-biased=
    """,
    "Muon has the quintic iteration, and AdamW beside it": """
        --muon-coefficient-type=quintic --muon-scalar-optimizer=adam
    """,
    "Muon orthogonalises whole projections, and not heads or their parts": """
        --muon-split-mla-qkv --muon-split-qkv-per-head
    """,
    "the loss of multi-token prediction is a mean cross-entropy over its own labels": """
        --mtp-ce-loss-weight=1.0 --mtp-kl-loss-weight=0.0 --mtp-normalize-loss-by-main-tokens
    """,
    "parameters are frozen by their names": "--freeze-base-model-for-mtp",
    "norms decay only by a --recipe": "--rmsnorm-weight-decay-mult=0.0",
    "only the optimizer's update changes a weight": "--embedding-min-norm=",
    "the learning rate follows --lr-decay-style alone": "--step-lr-rescale-schedule=",
    "samples have one length, into which --sft packs conversations": """
        --sequence-packing-scheduler= --sft-mock-dataset-config-json= --use-varlen-dataset
    """,
    "a run goes on where it was; --ckpt-step goes back, and --finetune starts at 0": """
        --override-ckpt-iteration=
    """,
    "it is now --micro-batch-size": "--batch-size=",
    "it is now --tensor-model-parallel-size": "--model-parallel-size=",
    "it is now --lr-warmup-fraction": "--warmup=",
    "only pretraining and fine-tuning of GPT models are built": """
        --bert-load= --decoder-num-layers= --decoder-seq-length= --fim-data --freeze-all-layers
        --ict-load= --perform-rl-step
        --pipeline-model-parallel-split-rank= --retro-add-retriever --vision-pretraining
    """,
    "no logits are stored; --teacher computes a teacher's in each step": """
        --logits-load-dir= --logits-save-dir=
    """,
    "tools/convert_checkpoint.py converts checkpoints": """
        --ckpt-convert-format= --ckpt-convert-save=
    """,
    "weights and dropout follow from --seed and --init-method-std alone": """
        --data-parallel-random-init --init-method-xavier-uniform
    """,
    "a pad id that is also another special id is never masked": "--allow-ambiguous-pad-tokens",
    "the batch size is never changed for you": "--decrease-batch-size-if-needed",
    "weights, activations and their residual stream share one type": """
        --embedding-weights-in-fp32 --fp32-residual-connection --output-logit-dtype=bf16
    """,
    "--dry-run plans a run without its ranks": "--fake-process-group",
    "only the blocks' products have a type under 16 bits, which is --fp8-format": """
        --fp4-format= --fp4-param-gather --fp8-output-proj --kitchen-config-file=
        --kitchen-recipe-number= --moe-combine-bwd-dtype=bf16 --moe-dispatch-fwd-dtype=bf16
        --moe-training-matches-inference --te-precision-config-file=
    """,
    "only checkpoints are written to files": """
        --save-activations-interval= --save-dgrads-interval= --save-params-interval=
        --save-tokens-per-expert-interval= --save-wgrads-interval=
    """,
    "stages are set by --pipeline-model-parallel-layout": "--standalone-embedding-stage",
    "settings come from the command line or --config": "--yaml-cfg=",
    "any layout loads a checkpoint, so give the one that you want": """
        --use-mp-args-from-checkpoint-args
    """,
    "weights are sharded over the data ranks, by --use-megatron-fsdp": """
        --expert-tensor-parallel-num-weight-shards=1 --tensor-parallel-num-weight-shards=1
    """,
}

# What to do instead, with the flags for which it is said. A flag of NO_EFFECT that stands here is
# one that a run may depend on, so it gets a notice of its own.
REMEDIES = {
    "give --fp8-format e4m3 --fp8-recipe blockwise in its place, or remove it to train in --bf16": (
        "--fp4-format"
    ),
    "--dry-run estimates it, and --use-distributed-optimizer or --use-megatron-fsdp lowers it": (
        "--optimizer-cpu-offload"
    ),
    "--dry-run estimates it, and --recompute-granularity full lowers it": (
        "--cpu-offloading-num-layers --fine-grained-activation-offloading"
    ),
    "give --distributed-timeout-minutes, of which starting and saving get 20 times as much": (
        "--distributed-timeout-seconds-after-init"
    ),
    "multiply --mtp-loss-scaling-factor by it instead": "--mtp-ce-loss-weight",
    "give --freeze with globs on those of the base model instead": "--freeze-base-model-for-mtp",
    "remove it, and resume with another --lr and --override-opt-param-scheduler at each change": (
        "--step-lr-rescale-schedule"
    ),
}

FOREIGN_FLAGS = foreign_flags(
    NO_EFFECT | tokenizer.NO_EFFECT, REFUSED | tokenizer.REFUSED, REMEDIES
)

# The flags of model variants that are not built. A Megatron checkpoint that sets one is refused.
OTHER_MODELS = [name for name, entry in FOREIGN_FLAGS.items() if entry.reason == NOT_BUILT]
