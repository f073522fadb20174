"""Runs on the simulated GPUs. Their ranks are forked, like those of `tests/ranks.py`."""

from megatron_lite.training.report import Reporter
from tests.ranks import Job, _pretrain

MOCK = """--mock-data --tokenizer-type NullTokenizer --lr 1e-4 --train-iters 3 --eval-iters 1
    --log-interval 1"""
NO_DROPOUT = "--hidden-dropout 0 --attention-dropout 0"
SMALL = f"""{MOCK} --num-layers 4 --hidden-size 128 --num-attention-heads 4 --seq-length 128
    --micro-batch-size 2 --global-batch-size 16 --vocab-size 999"""
LLAMA = f"""--swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
    --group-query-attention --untie-embeddings-and-output-weights {NO_DROPOUT}"""
LLAMA_8B = f"""{MOCK} {LLAMA} --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --bf16
    --num-attention-heads 32 --num-query-groups 8 --vocab-size 128255 --seq-length 8192
    --micro-batch-size 1"""
GPT_124M = f"""{MOCK} --num-layers 12 --hidden-size 768 --num-attention-heads 12 --seq-length 1024
    --vocab-size 50256 --micro-batch-size 16 --bf16"""
TENSOR, PIPELINE = "--tensor-model-parallel-size", "--pipeline-model-parallel-size"
CONTEXT, SHARDED = "--context-parallel-size", "--use-distributed-optimizer"
SEQUENCE, FULL = f"{TENSOR} 2 --sequence-parallel", "--recompute-granularity full"
FSDP, ZERO_BUBBLE = "--use-megatron-fsdp", "--pipeline-schedule zero-bubble"
BF16_MOMENTS = "--use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16"
EAGER, MASKED = "--no-compile", "--reset-attention-mask"


def train(flags, ranks=1, *, before=None, **options):
    """`pretrain_gpt.py` on the CUDA path. It must succeed, and compile unless told not to."""
    run = Job(ranks, _pretrain, flags.split(), before, **options).wait(900)
    return on_the_gpu(run)


def on_the_gpu(run):
    assert "device: NVIDIA H100" in run.succeeded().stdout
    assert "without compilation" not in run.stdout and run.losses
    return run


def at_each_step(read):
    """For a run's `before`: its result is what `read` gave at the end of each step."""
    values, step = [], Reporter.step
    Reporter.step = lambda *given: (step(*given), values.append(read()))
    return lambda: values
