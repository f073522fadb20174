"""Each family trains, on every layout, and is exported, beside transformers doing the same."""

import functools
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from megatron_lite.tools import convert_checkpoint
from tests.interop.helpers import DATA, call, their_loss, their_model
from tests.interop.random_models import SETTINGS, saved_model
from tests.ranks import train

STEPS = 4
BATCH = 4
LENGTH = 80  # past each window and chunk, and no multiple of 64
RATE = 1e-3
RECIPE = """
import torch
from megatron_lite.api import Recipe
recipe = Recipe(dataset=lambda split, *_: torch.load("samples.pt") if split == "train" else None)
"""
FLAGS = f"""--init-from-hf model --recipe samples.py --seq-length {LENGTH} --micro-batch-size 1
    --global-batch-size {BATCH} --train-iters {STEPS} --lr {RATE} --lr-decay-style constant
    --weight-decay 0 --clip-grad 0 --adam-eps 1e-6 --moe-router-bias-update-rate 0 --eval-iters 0
    --log-interval 1"""
LAYOUTS = {
    "one": "",
    "compiled": "",
    "tensor": "--tensor-model-parallel-size 2 --sequence-parallel",
    "context": "--context-parallel-size 2",
    "pipeline": "--pipeline-model-parallel-size 2",
    "sharded": "--use-megatron-fsdp",
    "expert": "--expert-model-parallel-size 2",
}
QUICK = [("qwen3_next", "tensor"), ("gpt_oss", "expert"), ("nemotron_h", "pipeline")]


@dataclass
class Reference:
    """What transformers' training of the model in `folder` gave."""

    folder: Path
    class_name: str
    samples: torch.Tensor
    losses: list
    norms: list
    last_loss: float  # on all samples


@pytest.fixture(scope="module")
def reference_of(tmp_path_factory):
    @functools.cache
    def trained(family):
        folder = tmp_path_factory.mktemp(family)
        model = saved_model(family, folder / "model")
        samples = torch.randint(383, (STEPS * BATCH, LENGTH + 1))
        torch.save(samples, folder / "samples.pt")
        (folder / "samples.py").write_text(RECIPE)

        optimizer = torch.optim.Adam(model.parameters(), RATE, eps=1e-6)
        losses = []
        norms = []
        for batch in samples.split(BATCH):
            logits = model(batch[:, :-1], use_cache=False).logits
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
            loss.backward()
            gradients = [x.grad for x in model.parameters() if x.grad is not None]
            losses.append(loss.item())
            norms.append(torch.nn.utils.get_total_norm(gradients).item())
            optimizer.step()
            optimizer.zero_grad()
        last_loss = their_loss(model.requires_grad_(False), samples)
        return Reference(folder, type(model).__name__, samples, losses, norms, last_loss)

    return trained


def cases():
    for family, settings in SETTINGS.items():
        for layout in LAYOUTS:
            if layout == "expert" and "num_experts_per_tok" not in settings:
                continue
            is_quick = layout == "one" or (family, layout) in QUICK
            yield pytest.param(family, layout, marks=[] if is_quick else [pytest.mark.slow])


@pytest.mark.parametrize(("family", "layout"), list(cases()))
def test_training_and_its_export_follow_transformers(
    family, layout, reference_of, tmp_path, capsys
):
    theirs = reference_of(family)
    ranks = 2 if LAYOUTS[layout] else 1
    flags = f"{FLAGS} {LAYOUTS[layout]} --save {tmp_path}/run"
    run = train(flags, ranks, cwd=theirs.folder, compiled=layout == "compiled").succeeded()
    assert list(run.losses.values()) == pytest.approx(theirs.losses, abs=1e-4)
    norms = list(run.figures("grad norm").values())
    assert norms == pytest.approx(theirs.norms, rel=1e-3, abs=1e-3)

    call(convert_checkpoint, capsys, "--load", tmp_path / "run", "--to-hf", tmp_path / "out")
    exported = their_model(tmp_path / "out")
    assert type(exported).__name__ == theirs.class_name
    assert their_loss(exported, theirs.samples) == pytest.approx(theirs.last_loss, abs=1e-4)


@pytest.mark.slow
def test_a_dense_hybrid_is_upcycled_by_a_pattern_with_experts(tmp_path):
    saved_model("nemotron_h", tmp_path, layers_block_type=["mamba", "mlp", "attention", "mlp"])
    dense = (
        f"--init-from-hf {tmp_path} {DATA} --train-iters 1 --lr 0 --eval-iters 0 --log-interval 1"
    )
    sparse = f"{dense} --num-experts 4 --moe-use-upcycling --hybrid-layer-pattern"
    expected = train(dense).succeeded().losses[1]
    assert train(f"{sparse} ME*-").succeeded().losses[1] == pytest.approx(expected, abs=1e-4)
    train(f"{sparse} EM*-").refused("--hybrid-layer-pattern", "contradicts")
