import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.data.cyclic import Cycle
from tests.checkpoint.helpers import SMALL, at
from tests.models import datasets_of, settings_of
from tests.ranks import REFERENCE, train

CYCLIC = "--dataloader-type cyclic"


@given(st.integers(12, 60), st.integers(1, 3), st.integers(1, 4), st.booleans())
def test_each_rank_gets_what_megatrons_sampler_would_give_it(samples, size, ranks, is_sharded):
    cycle, count = Cycle(samples, size, ranks, is_sharded), samples // (size * ranks) * size
    drawn = count if is_sharded else samples // size * size
    order = torch.randperm(drawn, generator=torch.Generator().manual_seed(0))
    ours = torch.tensor([cycle.sample_at(n) for n in range(count * ranks)]).view(-1, ranks, size)
    for rank in range(ranks):
        theirs = rank * count + order if is_sharded else order[rank::ranks][:count]
        assert ours[:, rank].flatten().tolist() == theirs.tolist()
    longer = [cycle.sample_at(n) for n in range(3 * samples)]
    assert len(set(longer)) == len(longer) and max(longer) < cycle.reach(len(longer))


@pytest.mark.parametrize(
    ("blend", "length"),
    [
        ("{}/a_text_document", (56_470 - 1) // 16),
        ("1 {0}/a_text_document 2 {0}/b_text_document", 9),
    ],
)
def test_it_shuffles_the_whole_dataset_that_megatron_would_build(blend, length, monkeypatch):
    monkeypatch.setattr(
        "tests.models.TINY",
        f"{SMALL} --vocab-file {REFERENCE}/vocab.json --merge-file {REFERENCE}/merges.txt",
    )
    settings = settings_of(
        f"{CYCLIC} --data-path {blend.format(REFERENCE)} --split 1 --seq-length 16 --train-iters 2"
    )
    samples = datasets_of(settings).train
    assert samples.plan.cycle.samples == length and samples.read(range(8)).shape == (8, 17)


def test_a_run_keeps_its_order_on_another_layout_and_refuses_another_order(tmp_path):
    unbroken = train(f"{SMALL} {CYCLIC}", 2).succeeded().losses
    train(f"{SMALL} {CYCLIC} {at(tmp_path)} --exit-interval 3", 2).succeeded()
    train(f"{SMALL} {at(tmp_path)}").refused("--dataloader-type is single, and was cyclic")
    resumed = train(f"{SMALL} {CYCLIC} {at(tmp_path)} --micro-batch-size 1").succeeded().losses
    assert resumed == pytest.approx({n: unbroken[n] for n in range(4, 9)}, abs=2e-5)
    assert train(f"{SMALL} --exit-interval 1").losses[1] != pytest.approx(unbroken[1], abs=1e-4)
