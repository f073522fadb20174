import pytest

from tests.ranks import recorded

slow = pytest.mark.slow
EXPERT, SHARDS = "--expert-model-parallel-size", "--expert-tensor-parallel-size"
SEQUENCE = "--tensor-model-parallel-size 2 --sequence-parallel"
PIPELINE, CONTEXT = "--pipeline-model-parallel-size 2", "--context-parallel-size 2"
SHARDED, FULL = "--use-distributed-optimizer", "--recompute-granularity full"
RUNS = ["mixtral", "qwen3_moe", "deepseek"]
MIXTRAL, QWEN, DEEPSEEK = (recorded(name)["flags"] for name in RUNS)
LATENT = """--multi-latent-attention --kv-lora-rank 16 --qk-head-dim 12 --qk-pos-emb-head-dim 8
    --v-head-dim 10"""


def from_seed(flags):
    return flags.split(" ", 2)[2]


def slowly(*values):
    return pytest.param(*values, marks=slow)


def assert_same_curve(run, other, labels=("lm loss",), tolerance=2e-5):
    for label in labels:
        expected = other.succeeded().figures(label)
        assert expected and run.succeeded().figures(label) == pytest.approx(expected, abs=tolerance)
    assert run.figures("grad norm") == pytest.approx(other.figures("grad norm"), abs=0.002)
