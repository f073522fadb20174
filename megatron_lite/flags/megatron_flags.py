"""Megatron-LM's flags that set nothing here, from 23.06 and Core 0.16.1, each with the reason.

`--flag` is a switch and `--flag=` takes values. A refused `--flag=0` is accepted at that value.
A flag that would change the trained model, or that guards a run, never stands in NO_EFFECT.
"""

from megatron_lite.flags import tokenizer
from megatron_lite.flags.parser import foreign_flags

NO_EFFECT = {
    "it tunes Megatron's kernels, memory or communication": """
        --DDP-impl= --attention-backend= --batch-invariant-mode --cp-comm-type=
        --cpu-offloading-num-layers= --create-all-gather-group --cross-entropy-fusion-impl=
        --cuda-graph-impl= --cuda-graph-warmup-steps= --ddp-average-in-collective --ddp-bucket-size=
        --ddp-num-buckets= --ddp-pad-buckets-for-high-nccl-busbw --defer-embedding-wgrad-compute
        --cuda-graph-scope= --delay-wgrad-compute --disable-async-tensor-model-parallel-allreduce
        --disable-clone-scatter-output-in-embedding --disable-gloo-process-groups
        --disable-jit-fuser --disable-manual-gc-eval --disable-msc --disable-symmetric-registration
        --disable-tp-comm-bulk-dgrad --disable-tp-comm-bulk-wgrad --disable-tp-comm-overlap-ag
        --disable-tp-comm-overlap-rs --disable-tp-comm-split-ag --disable-tp-comm-split-rs
        --distribute-saved-activations --empty-unused-memory-level= --enable-cuda-graph
        --enable-experimental --exit-signal-handler-for-dataloader --external-cuda-graph
        --fine-grained-activation-offloading --hierarchical-context-parallel-sizes=
        --high-priority-stream-groups= --hybrid-context-parallel --lazy-mpu-init= --local-rank=
        --local_rank= --manual-gc --manual-gc-interval=
        --microbatch-group-size-per-virtual-pipeline-stage= --nccl-communicator-config-path=
        --no-align-grad-reduce --no-align-param-gather --no-async-tensor-model-parallel-allreduce
        --no-bias-dropout-fusion --no-bias-swiglu-fusion --no-clone-scatter-output-in-embedding
        --no-contiguous-buffers-in-local-ddp --no-gradient-accumulation-fusion
        --no-gradient-reduce-div-fusion --no-manual-gc-eval --no-masked-softmax-fusion
        --no-overlap-p2p-communication --no-persist-layer-norm --no-rope-fusion
        --no-scatter-gather-tensors-in-pipeline --no-tp-comm-bulk-dgrad --no-tp-comm-bulk-wgrad
        --no-tp-comm-overlap-ag --no-tp-comm-overlap-rs --no-tp-comm-split-ag --no-tp-comm-split-rs
        --num-distributed-optimizer-instances= --optimizer-cpu-offload --padded-vocab-size=
        --pipeline-model-parallel-comm-backend= --recompute-modules= --sharp-enabled-group=
        --symmetric-ar-type= --te-rng-tracker --tp-comm-bootstrap-backend= --tp-comm-overlap
        --tp-comm-overlap-cfg= --tp-comm-overlap-rs-dgrad --train-sync-interval= --transformer-impl=
        --use-kitchen-attention --use-legacy-models --use-mcore-models --use-nccl-ub
        --use-ring-exchange-p2p --use-sharp --use-te-activation-func --use-tp-pp-dp-mapping
        --use-fused-weighted-squared-relu --wgrad-deferral-limit=
    """,
    "it tunes how Megatron moves, multiplies or caches for experts and latent attention": """
        --cache-mla-latents --ep-overlap-early-attn-memory-release --moe-deepep-num-sms=
        --moe-enable-deepep --moe-enable-routing-replay --moe-extended-tp
        --moe-flex-dispatcher-backend= --moe-grouped-gemm --moe-hybridep-num-sms=
        --moe-layer-recompute --moe-pad-expert-input-to-capacity
        --moe-pad-experts-for-cuda-graph-inference --moe-permute-fusion --moe-router-fusion
        --moe-router-padding-for-fp8 --moe-router-padding-for-quantization
        --moe-shared-expert-overlap --moe-token-dispatcher-type= --moe-use-legacy-grouped-gemm
        --overlap-moe-expert-parallel-comm
    """,
    "sums, gradients, Adam's states and softmax are always in fp32": """
        --accumulate-allreduce-grads-in-fp32 --apply-query-key-layer-scaling
        --attention-softmax-in-fp32
        --disable-bf16-reduced-precision-matmul --exp-avg-dtype= --exp-avg-sq-dtype=
        --fp16-lm-cross-entropy --load-main-params-from-ckpt --main-grads-dtype=
        --main-params-dtype= --no-query-key-layer-scaling --use-precision-aware-optimizer
    """,
    "it tunes a feature that is off here, and refused when asked for": """
        --adlr-autoresume-interval= --calc-ft-timeouts --data-parallel-sharding-strategy=
        --disable-fp8-wgrad --disable-mamba-mem-eff-path --disable-strict-fsdp-dtensor-load
        --dsa-indexer-head-dim= --dsa-indexer-loss-coeff= --dsa-indexer-n-heads= --dsa-indexer-topk=
        --dsa-indexer-use-sparse-loss --enable-full-sharding-in-hsdp --error-injection-type=
        --fim-eod-token= --fim-fragment-rate= --fim-middle-token= --fim-no-prefix= --fim-pad-token=
        --fim-prefix-token= --fim-rate= --fim-split-sample= --fim-spm-rate= --fim-suffix-token=
        --first-last-layers-bf16 --fp4-quantizer-factory= --fp4-recipe= --fp8-amax-compute-algo=
        --fp8-amax-history-len= --fp8-interval= --fp8-margin= --fp8-quantizer-factory= --fp8-recipe=
        --fsdp-double-buffer --fsdp-manual-registration --ft-num-warmup-iters=
        --inprocess-active-world-size= --inprocess-barrier-timeout= --inprocess-completion-timeout=
        --inprocess-empty-cuda-cache --inprocess-granularity= --inprocess-hard-timeout=
        --inprocess-heartbeat-interval= --inprocess-heartbeat-timeout= --inprocess-last-call-wait=
        --inprocess-max-iterations= --inprocess-monitor-process-interval=
        --inprocess-monitor-thread-interval= --inprocess-progress-watchdog-interval=
        --inprocess-soft-timeout= --inprocess-termination-grace-time= --keep-fp8-transpose-cache
        --kitchen-attention-backend= --linear-conv-kernel-dim= --linear-key-head-dim=
        --linear-num-key-heads= --linear-num-value-heads= --linear-value-head-dim= --mamba-head-dim=
        --mamba-num-groups= --mamba-num-heads= --mamba-state-dim= --max-seqlen-per-dp-cp-rank=
        --min-offloaded-tensor-size= --mrope-section= --no-fp8-wgrad --no-pin-cpu-grads
        --no-pin-cpu-params --no-strict-fsdp-dtensor-load --non-persistent-global-ckpt-dir=
        --non-persistent-local-ckpt-algo= --non-persistent-local-ckpt-dir=
        --num-layers-at-end-in-bf16= --num-layers-at-start-in-bf16= --offload-modules=
        --optimizer-offload-fraction= --outer-dp-sharding-strategy= --overlap-cpu-optimizer-d2h-h2d
        --qk-clip-alpha= --qk-clip-threshold= --relative-attention-max-distance=
        --relative-attention-num-buckets= --replication-factor= --replication-jump=
        --result-rejected-tracker-filename= --reuse-grad-buf-for-mxfp8-param-ag
        --rl-inference-expert-tensor-model-parallel-size= --sft-tokenizer-prompt-format=
        --sgd-momentum= --suggested-communication-unit-size= --torch-fsdp2-no-reshard-after-forward
        --use-torch-optimizer-for-cpu-offload
    """,
    "this is always how it works here": """
        --calculate-per-token-loss --cross-entropy-loss-fusion
        --ddp-reduce-scatter-with-fp32-accumulation
        --init-model-with-meta-device --log-batch-size-to-tensorboard
        --no-create-attention-mask-in-dataloader --no-load-rng --no-mmap-bin-files --no-save-rng
        --overlap-grad-reduce
        --overlap-p2p-communication --overlap-p2p-communication-warmup-flush --overlap-param-gather
        --overlap-param-gather-with-optimizer-step --use-cpu-initialization --use-flash-attn
        --use-pytorch-profiler --yarn-correction-range-round-to-int
    """,
    "it asks for logs that are not kept here": """
        --app-tag-run-name= --app-tag-run-version= --config-logger-dir=
        --disable-straggler-on-startup --dump-param-to-param-group-map= --log-device-memory-used
        --log-energy --log-max-attention-logit --log-memory-interval= --log-num-zeros-in-grad
        --log-progress --logging-level= --memory-snapshot-path= --no-barrier-with-level-1-timing
        --no-log-learnig-rate-to-tensorboard --no-one-logger --one-logger-async
        --one-logger-project= --one-logger-run-name= --record-memory-history
        --run-workload-inspector-server --straggler-ctrlr-port=
        --tensorboard-queue-size= --timing-log-level= --timing-log-option=
    """,
    "checkpoints have one format, which any layout loads": """
        --auto-detect-ckpt-format --ckpt-assume-constant-structure
        --ckpt-convert-update-legacy-dist-opt-format --ckpt-format= --ckpt-fully-parallel-load
        --ckpt-fully-parallel-save --disable-ckpt-fully-parallel-save
        --disable-use-tokenizer-model-from-checkpoint-args --dist-ckpt-format=
        --dist-ckpt-optim-fully-reshardable --dist-ckpt-save-pre-mcore-014 --dist-ckpt-strictness=
        --distrib-optim-fully-reshardable-mem-efficient --no-ckpt-fully-parallel-save
        --no-use-tokenizer-model-from-checkpoint-args --use-dist-ckpt --use-persistent-ckpt-worker
    """,
    "weights that are loaded are never drawn first": "--no-initialization",
    "it is for another of Megatron's models or tasks": """
        --bert-embedder-type= --bert-no-binary-head --biencoder-projection-dim=
        --biencoder-shared-query-context-model --block-data-path= --classes-fraction=
        --data-per-class-fraction= --decode-only-cuda-graphs --dino-bottleneck-size=
        --dino-freeze-last-layer= --dino-head-hidden-size= --dino-local-crops-number=
        --dino-local-img-size= --dino-norm-last-layer --dino-teacher-temp=
        --dino-warmup-teacher-temp= --dino-warmup-teacher-temp-epochs= --disable-chunked-prefill
        --embedding-path= --enable-chunked-prefill --evidence-data-path= --flash-decode
        --grpo-clamp-eps-lower= --grpo-clamp-eps-upper= --grpo-entropy-term-weight=
        --grpo-filter-groups-with-same-reward --grpo-group-size= --grpo-iterations= --grpo-kl-beta=
        --grpo-prompts-per-step= --head-lr-mult= --ict-head-size= --img-h= --img-w=
        --indexer-batch-size= --indexer-log-interval= --inference-batch-times-seqlen-threshold=
        --inference-coordinator-port= --inference-dynamic-batching
        --inference-dynamic-batching-block-size= --inference-dynamic-batching-buffer-size-gb=
        --inference-dynamic-batching-cuda-graph-max-tokens=
        --inference-dynamic-batching-cuda-graph-mixed-prefill-count=
        --inference-dynamic-batching-max-requests= --inference-dynamic-batching-max-tokens=
        --inference-dynamic-batching-num-cuda-graphs=
        --inference-dynamic-batching-paused-buffer-size-gb=
        --inference-dynamic-batching-track-paused-request-events
        --inference-dynamic-batching-unified-memory-level= --inference-fuse-tp-communication
        --inference-logging-step-interval= --inference-max-batch-size= --inference-max-requests=
        --inference-max-seq-length= --inference-rng-tracker --inference-wandb-logging
        --iter-per-epoch= --langrl-env-config= --langrl-external-server
        --langrl-inference-server-conversation-template= --langrl-inference-server-type=
        --mask-factor= --mask-prob= --mask-type= --max-tokens-to-oom= --mlp-chunks-for-prefill=
        --nccl-all-reduce-for-prefill --no-inference-wandb-logging --no-langrl-external-server
        --no-rl-inference-logprobs-is-correction --no-rl-offload-inference-model-weights-when-idle
        --no-rl-offload-kv-cache-during-training --no-rl-partial-rollouts
        --no-rl-remove-kv-cache-during-training --no-rl-reset-cuda-graphs --no-rl-skip-bos-token
        --no-rl-training-cuda-graphs --no-rl-use-sequence-packing --no-rl-verify-model-weights-swap
        --num-channels= --num-classes= --output-bert-embeddings --patch-dim= --query-in-block-prob=
        --refit-method= --retriever-report-topk-accuracies= --retriever-score-scaling
        --retriever-seq-length= --retro-cyclic-train-iters= --retro-encoder-attention-dropout=
        --retro-encoder-hidden-dropout= --retro-encoder-layers= --retro-num-neighbors=
        --retro-num-retrieved-chunks= --retro-return-doc-ids --retro-workdir=
        --rl-default-temperature= --rl-default-top-k= --rl-default-top-p=
        --rl-importance-sampling-truncation-coef= --rl-inference-expert-model-parallel-size=
        --rl-inference-logprobs-is-correction --rl-inference-model-unified-memory-level=
        --rl-inference-pipeline-model-parallel-size= --rl-inference-tensor-model-parallel-size=
        --rl-offload-inference-model-weights-when-idle --rl-offload-kv-cache-during-training
        --rl-offload-optimizer-during-inference --rl-parallel-generation-tasks=
        --rl-partial-rollouts --rl-prompts-per-eval= --rl-remove-kv-cache-during-training
        --rl-reset-cuda-graphs --rl-sequence-packing-algo=
        --rl-sequence-packing-max-sequences-per-bin= --rl-skip-bos-token --rl-training-cuda-graphs
        --rl-use-sequence-packing --rl-verify-model-weights-swap --sample-rate= --short-seq-prob=
        --swin-backbone-type= --titles-data-path= --use-legacy-static-engine --use-one-sent-docs
        --vision-backbone-type= --vision-pretraining-type=
    """,
    "it tunes Megatron's data loader": """
        --data-impl= --dataloader-defer-npy-index-mmap --dataloader-fast-cache-load --mmap-warmup
        --num-dataset-builder-threads= --num-workers= --object-storage-cache-path=
        --per-dataset-sequences-path=
    """,
}

NOT_BUILT = "this variant of the model is not built"
REFUSED = {
    NOT_BUILT: """
        --activation-func-clamp-value= --apply-residual-connection-post-layernorm
        --attention-output-gate --experimental-attention-variant= --glu-linear-offset=0.0
        --heterogeneous-layers-config-encoded-json= --heterogeneous-layers-config-path=
        --hybrid-attention-ratio=0.0 --hybrid-mlp-ratio=0.0 --hybrid-override-pattern=
        --is-hybrid-model --linear-attention-freq= --mtp-standalone --onnx-safe= --qk-clip
        --qk-l2-norm --softmax-type=vanilla
    """,
    "this guard of a run is not built; see docs/long-runs.md for those that are": """
        --adlr-autoresume --distributed-timeout-seconds-after-init=
        --enable-ft-package --error-injection-rate=0 --inprocess-restart
        --non-persistent-ckpt-type= --non-persistent-save-interval= --replication
        --test-mode
    """,
    "parts of the model are swapped by --recipe": "--spec=",
    "one-dimensional parameters decay only by a --recipe": """
        --apply-wd-to-qk-layernorm --no-weight-decay-cond-type=
    """,
    "it is now --micro-batch-size": "--batch-size=",
    "it is now --tensor-model-parallel-size": "--model-parallel-size=",
    "it is now --lr-warmup-fraction": "--warmup=",
    "only pretraining of GPT models is built": """
        --bert-load= --decoder-num-layers= --decoder-seq-length= --fim-data --ict-load=
        --perform-rl-step --pipeline-model-parallel-split-rank= --retro-add-retriever --sft
        --vision-pretraining
    """,
    "tools/convert_checkpoint.py converts checkpoints": """
        --ckpt-convert-format= --ckpt-convert-save=
    """,
    "weights and dropout follow from --seed and --init-method-std alone": """
        --data-parallel-random-init --init-method-xavier-uniform
    """,
    "a pad id that is also another special id is never masked": "--allow-ambiguous-pad-tokens",
    "the batch size is never changed for you": """
        --decrease-batch-size-if-needed
    """,
    "weights, activations and their residual stream share one type": """
        --embedding-weights-in-fp32 --fp32-residual-connection
    """,
    "--dry-run plans a run without its ranks": """
        --fake-process-group
    """,
    "FP8 and FP4 are not built; use --bf16": """
        --fp4-format= --fp4-param-gather --fp8-e4m3 --fp8-format= --fp8-hybrid --fp8-param-gather
        --te-precision-config-file=
    """,
    "gradients are never written to files": "--save-dgrads-interval= --save-wgrads-interval=",
    "stages are set by --decoder-first-pipeline-num-layers and its like": """
        --pipeline-model-parallel-layout= --standalone-embedding-stage
    """,
    "settings come from the command line or --config": "--yaml-cfg=",
    "any layout loads a checkpoint, so give the one that you want": """
        --use-mp-args-from-checkpoint-args
    """,
    "fully sharded parameters are not built; use --use-distributed-optimizer": """
        --use-megatron-fsdp --use-torch-fsdp2
    """,
}

FOREIGN_FLAGS = foreign_flags(NO_EFFECT | tokenizer.NO_EFFECT, REFUSED | tokenizer.REFUSED)
OTHER_MODELS = [name for name, entry in FOREIGN_FLAGS.items() if entry.reason == NOT_BUILT]
