"""The flags of the layouts and models that the checks train."""

from tests.model.helpers import CLAMPED, GATED_SINKS, ONE_GROUP
from tests.model.hybrids.helpers import RECURRENT_SIZES
from tests.ranks import FROM_SEED, ROOT, recorded

# Layouts, each for two ranks.
PLAIN_TENSOR = "--tensor-model-parallel-size 2"
TENSOR = f"{PLAIN_TENSOR} --sequence-parallel"
PIPELINE = "--pipeline-model-parallel-size 2"
CONTEXT = "--context-parallel-size 2"
EXPERT = "--expert-model-parallel-size 2"
SHARDED_OPTIMIZER = "--use-distributed-optimizer"
FSDP = "--use-megatron-fsdp"

# Options to add to a model's flags.
FP16 = "--fp16 --loss-scale 1024"
FP8_BY_ROW = "--fp8-e4m3 --fp8-recipe rowwise"
FP8_BY_BLOCK = "--fp8-e4m3 --fp8-recipe blockwise"
BF16_MOMENTS = "--use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16"
COMPARE_REPLICAS = "--check-weight-hash-across-dp-replicas-interval 5"
GUARDS = f"--log-straggler {COMPARE_REPLICAS} --log-throughput"

# Models of which no run of Megatron's is recorded.
MTP_AND_TOKEN_DROPPING = f"""
    {recorded("deepseek")["flags"]} --mtp-num-layers 1 --moe-expert-capacity-factor 1
    --moe-router-load-balancing-type global_aux_loss --exit-interval 5"""
MODERN_PARTS = f"""
    {FROM_SEED} {GATED_SINKS} {CLAMPED} {ONE_GROUP} --qk-clip --qk-clip-threshold 0.05
    --exit-interval 5"""
HYBRID = f"{FROM_SEED} {RECURRENT_SIZES} --hybrid-layer-pattern MG*- --reset-attention-mask"
RECIPE = f"{FROM_SEED} --recipe {ROOT}/tests/model/recipes/every_example.py"
PRESET = """
    --preset fast --num-layers 2 --seq-length 64 --global-batch-size 4 --train-iters 100
    --data-path a_text_document --vocab-file vocab.json --merge-file merges.txt --split 9,1,0
    --muon-fp32-matmul-prec high --eval-iters 0 --log-interval 1 --exit-interval 8"""
