import textwrap

import pytest

from tests.models import TINY
from tests.ranks import ROOT, recorded

EXAMPLES = ROOT / "examples" / "recipes"
TENSOR, SHARDED = "--tensor-model-parallel-size 2", "--use-distributed-optimizer"
SEQUENCE, PIPELINE = f"{TENSOR} --sequence-parallel", "--pipeline-model-parallel-size 2"
CONTEXT, FULL = "--context-parallel-size 2", "--recompute-granularity full"
SHORT = f"{TINY} --global-batch-size 4"
FULLY_SHARDED = "--use-megatron-fsdp"
PACKED = recorded("gpt2_packed")["flags"].replace("--init-from-hf tiny_gpt2 ", "")
PACKED += " --train-iters 3 --eval-iters 1 --init-method-std 0.2 --hidden-dropout 0.1"
IMPORTS = """import torch, torch.nn.functional as F
from torch import nn
from megatron_lite.api import *
"""


def written(folder, code, name="idea"):
    """The flag for a recipe with this code."""
    path = folder / f"{name}.py"
    path.write_text(IMPORTS + textwrap.dedent(code))
    return f"--recipe {path}"


def assert_same_curve(run, alone):
    assert run.succeeded().losses == pytest.approx(alone.succeeded().losses, abs=1e-4)
    assert run.figures("grad norm") == pytest.approx(alone.figures("grad norm"), abs=2e-3)
    assert run.evaluations == pytest.approx(alone.evaluations, abs=1e-4)


def at(folder):
    return f"--save {folder}/run --load {folder}/run"


OWN_ATTENTION = """
    class Gated(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.qkv = ColumnParallelLinear(32, [32, 32, 32], layer.groups, std=0.2)
            self.head_norm, self.gain = nn.RMSNorm(8), nn.Parameter(torch.tensor(0.5))
            self.out = RowParallelLinear(32, 32, layer.groups)
            nn.init.zeros_(self.out.weight)
            self.register_buffer("order", torch.randperm(32))
            self.register_buffer("inverse", self.order.argsort(), persistent=False)
        def forward(self, x, context):
            q, k, v = self.qkv(x[..., self.order]).unflatten(-1, (-1, 8)).chunk(3, 2)
            y = context.attend(self.head_norm(q), k, v) - self.gain * context.attend(k, q, v)
            return context.dropout(self.out(y.flatten(2))[..., self.inverse], 0.2)
    recipe = Recipe(attention=Gated, norm=lambda layer: nn.LayerNorm(32, bias=False))
"""
