"""Which runs are compiled, and that the others never wait for the compiler's import."""

import subprocess
import sys

import pytest
import torch

from megatron_lite.arguments.model_options import model_options
from megatron_lite.arguments.model_spec import model_spec
from megatron_lite.messages import UserError
from megatron_lite.parallel.groups import Groups
from megatron_lite.planning import blocks
from megatron_lite.training import compilation
from megatron_lite.training.compilation import with_compilation
from tests.model.experts.helpers import LATENT
from tests.models import TINY, settings_of
from tests.ranks import ROOT, train

LONG = "--hidden-size 256 --seq-length 256 --global-batch-size 8 --train-iters 1000"
ROPE = "--position-embedding-type rope"
HEAVY = ["torch._dynamo", "torch._inductor", "sympy", "transformers", "tensorboard", "fsspec"]


def compiles(flags, device="cpu", ranks=1):
    return with_compilation(settings_of(flags, ranks), torch.device(device)).model.compile


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", False),
        ("--force-compile", True),
        (LONG, True),
        (f"{LONG} --no-compile", False),
        (f"{LONG} --train-iters 100", False),
        (f"{LONG} --train-iters 100 --vocab-size 50000", True),
        (f"{LONG} --exit-interval 1", True),
        (f"{LONG} --train-iters 100 --num-experts 64", False),
        ("--train-iters 100000", True),
    ],
)
def test_a_run_on_cpus_compiles_if_its_whole_length_repays_that(flags, expected):
    assert compiles(flags) == expected


def test_a_gpu_compiles_however_short_the_run():
    assert compiles("", "cuda")
    assert not compiles("--no-compile", "cuda")


def test_the_layout_has_no_part_in_the_choice():
    assert compiles(f"{LONG} --tensor-model-parallel-size 2", ranks=8)


def test_the_two_flags_are_refused_together():
    with pytest.raises(UserError, match="--force-compile is refused with --no-compile"):
        settings_of("--force-compile --no-compile")


@pytest.mark.parametrize(
    "flags",
    [
        f"{ROPE} --window-size 3 0 --window-attn-skip-freq 2 --value-embedding-freq 2",
        f"{ROPE} --num-experts 4 --moe-layer-freq 2 --mtp-num-layers 1 --softmax-type learnable",
        f"{ROPE} --experimental-attention-variant gated_delta_net --linear-attention-freq 2",
        "--hybrid-layer-pattern M* --mamba-head-dim 8 --mamba-num-groups 2",
        LATENT,
    ],
)
def test_a_block_that_is_run_has_the_flops_of_one_that_is_traced(flags):
    settings = settings_of(flags)
    model = (model_spec(settings.architecture), settings.recipe, model_options(settings.model))
    traced = blocks.block_costs(*model, Groups(), blocks.TraceSetup(seq_length=16))
    assert blocks._is_quick_to_run(*model[:2], 16)
    assert blocks.block_flops(*model, 16) == [cost.flops for cost in traced]


def test_a_short_run_and_generation_import_nothing_heavy(tmp_path):
    flags = f"{TINY} --device cpu --eval-iters 1 --hidden-dropout 0.1 --save {tmp_path}"
    program = f"""if True:
        import sys, pretrain_gpt
        from megatron_lite.tools import generate
        pretrain_gpt.main({flags.split()})
        assert generate.main(["--load", "{tmp_path}", "--prompt", "1 2", "--device", "cpu"]) == 0
        print("imported:", [name for name in {HEAVY} if name in sys.modules])"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert "eager, as the run is too short" in done.stdout, done.stderr
    assert done.stdout.endswith("imported: []\n"), done.stderr


def test_a_resumed_run_goes_by_its_whole_length_and_not_by_what_is_left(tmp_path, monkeypatch):
    flags = f"--save {tmp_path} --load {tmp_path}"
    train(f"{TINY} {flags} --exit-interval 3").succeeded()
    assert settings_of(flags).start.resumed.iteration == 3
    three_of_four_steps = 3 * 2 * compilation.OVERHEAD_FLOPS
    monkeypatch.setattr(compilation, "FLOPS_THAT_REPAY_COMPILING", three_of_four_steps)
    assert compiles(flags)
    assert not compiles("--train-iters 1")
