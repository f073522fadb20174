import textwrap

from tests.models import TINY
from tests.ranks import ROOT

EXAMPLES = ROOT / "examples" / "recipes"
TENSOR, SHARDED = "--tensor-model-parallel-size 2", "--use-distributed-optimizer"
SEQUENCE, PIPELINE = f"{TENSOR} --sequence-parallel", "--pipeline-model-parallel-size 2"
CONTEXT, FULL = "--context-parallel-size 2", "--recompute-granularity full"
SHORT = f"{TINY} --global-batch-size 4"
IMPORTS = """import torch, torch.nn.functional as F
from torch import nn
from megatron_lite.api import *
"""


def written(folder, code, name="idea"):
    """The flag for a recipe with this code."""
    path = folder / f"{name}.py"
    path.write_text(IMPORTS + textwrap.dedent(code))
    return f"--recipe {path}"


def at(folder):
    return f"--save {folder}/run --load {folder}/run"
