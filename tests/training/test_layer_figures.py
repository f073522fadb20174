"""Each layer's figures and each source's loss: their values, on every layout, and at no harm."""

import pytest
import torch
import torch.nn.functional as F

from megatron_lite.model import context, forward_pass
from megatron_lite.optim.optimizer import Optimizer
from megatron_lite.training.batches import Batches
from tests.checkpoint.helpers import assert_same_state, read
from tests.faults import at_each_block, inject, record_builds
from tests.ranks import FROM_SEED, train
from tests.training.helpers import details_of, metrics_of

BLEND = f"""{FROM_SEED} --data-path 2 a_text_document 1 b_text_document --train-iters 4 --lr 0.01
    --lr-warmup-fraction 0 --eval-iters 0 --log-interval 2 --eod-mask-loss"""
TENSOR, PIPELINE = "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"
LAYERS = [f"layer {number}" for number in range(4)]


def measure_plainly():
    """Take the first step's figures by plain PyTorch, from a run with one microbatch."""
    builds = record_builds()
    found = {}
    blocks = iter(LAYERS)
    attentions = iter(LAYERS)

    def by_layer(read):
        model, _ = builds[0]
        modules = dict(zip(LAYERS, model.blocks.values(), strict=True))
        modules["output"] = model.final_norm
        modules["embedding"] = torch.nn.ModuleList(
            [model.word_embeddings, model.position_embeddings]
        )
        return {
            name: torch.cat([read(x).detach().flatten() for x in module.parameters()])
            for name, module in modules.items()
        }

    def see_block(block, y):
        found[f"activation rms/{next(blocks)}"] = y.square().mean().sqrt()

    def see_attention(q, k, *_):
        if not sources:  # the count of FLOPs runs a block before any batch
            return
        logits = torch.einsum("sbhd,tbhd->bhst", q, k) / q.shape[3] ** 0.5
        is_seen = torch.ones(len(q), len(q), dtype=torch.bool).tril()
        found[f"max attention logit/{next(attentions)}"] = logits[:, :, is_seen].max()

    def see_loss(hidden, table, labels, weights, *_):
        logits = (hidden @ table.T)[..., : builds[0][0].spec.vocab_size]
        losses = F.cross_entropy(logits.permute(0, 2, 1), labels, reduction="none")
        for name in set(sources):
            own = weights * torch.tensor([source == name for source in sources])
            found[f"lm loss/{name}"] = (losses * own).sum() / own.sum()

    def see_batch(batches, first, size, _):
        sources.extend(batches._samples.locate(n)[0].name for n in range(first, first + size))

    def see_update(step, *given, **named):
        gradients = by_layer(lambda x: x.main_grad)
        old = by_layer(lambda x: x)
        norm = step(*given, **named)
        for name, new in by_layer(lambda x: x).items():
            found[f"grad norm/{name}"] = gradients[name].norm()
            found[f"weight norm/{name}"] = new.norm()
            found[f"update size/{name}"] = (new - old[name]).norm() / new.norm()
        return norm

    def see_embedding(x, *_):
        found["activation rms/embedding"] = x.square().mean().sqrt()

    sources = []
    at_each_block(after=see_block)
    inject(forward_pass.ForwardPass, "begin", after=see_embedding)
    inject(context, "attend", before=see_attention)
    inject(forward_pass, "output_loss", before=see_loss)
    inject(Batches, "for_training", before=see_batch)
    inject(Optimizer, "step", instead=see_update)
    return lambda: {(1, name): value.item() for name, value in found.items()}


def test_the_figures_are_those_of_plain_pytorch(tmp_path):
    flags = f"{BLEND} --log-layers --micro-batch-size 8 --exit-interval 1 --save {tmp_path}"
    [expected] = train(flags, before=measure_plainly).succeeded().results
    assert details_of(tmp_path) == pytest.approx(expected, rel=1e-4)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    train(f"{BLEND} --log-layers --save {folder}").succeeded()
    return folder


def test_the_flag_adds_the_layers_at_each_log_line_and_changes_no_weight(alone, tmp_path):
    run = train(f"{BLEND} --save {tmp_path}").succeeded()
    assert_same_state(read(tmp_path, 4), read(alone, 4))
    assert {name for _, name in details_of(tmp_path)} == {
        "lm loss/a_text_document",
        "lm loss/b_text_document",
    }
    assert [x["iteration"] for x in metrics_of(alone) if "grad norm/layer 3" in x] == [1, 2, 4]
    assert run.stdout.count("training loss by source at iteration") == 3


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (4, f"{TENSOR} --sequence-parallel {PIPELINE} --num-layers-per-virtual-pipeline-stage 1"),
        pytest.param(
            4,
            "--context-parallel-size 2 --use-megatron-fsdp --recompute-granularity full",
            marks=pytest.mark.slow,
        ),
        pytest.param(4, f"{TENSOR} --use-distributed-optimizer", marks=pytest.mark.slow),
        pytest.param(2, f"{PIPELINE} --pipeline-schedule zero-bubble-v", marks=pytest.mark.slow),
        pytest.param(1, "--log-max-attention-logit --rollback-on-spike", marks=pytest.mark.slow),
    ],
)
def test_the_figures_are_the_same_on_every_layout(alone, tmp_path, ranks, layout):
    train(f"{BLEND} --log-layers {layout} --save {tmp_path}", ranks).succeeded()
    assert details_of(tmp_path) == pytest.approx(details_of(alone), rel=1e-3)


@pytest.mark.slow
def test_experts_and_mtp_modules_have_the_same_figures_on_two_ranks(tmp_path):
    flags = f"""{BLEND} --log-layers --num-experts 4 --disable-bias-linear --mtp-num-layers 1
        --position-embedding-type rope --moe-aux-loss-coeff 0"""
    train(f"{flags} --save {tmp_path}/one").succeeded()
    train(f"{flags} --save {tmp_path}/two --expert-model-parallel-size 2", 2).succeeded()
    assert (4, "activation rms/layer 4") in details_of(tmp_path / "one")
    assert details_of(tmp_path / "two") == pytest.approx(details_of(tmp_path / "one"), rel=1e-3)


@pytest.mark.slow
def test_compiled_blocks_give_the_same_figures_and_the_flag_changes_no_weight(alone, tmp_path):
    run = train(f"{BLEND} --log-layers --save {tmp_path}/on", compiled=True).succeeded()
    assert run.stayed_compiled
    train(f"{BLEND} --save {tmp_path}/off", compiled=True).succeeded()
    assert details_of(tmp_path / "on") == pytest.approx(details_of(alone), rel=1e-3)
    assert_same_state(read(tmp_path / "on", 4), read(tmp_path / "off", 4))
