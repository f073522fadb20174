"""Each overlap that the docs promise can happen on NCCL's streams, and no order deadlocks."""

import pytest

from megatron_lite.parallel.tensor import linear
from tests import strict
from tests.faults import at_each_block, inject
from tests.models import TINY
from tests.ranks import train
from tests.streams import Timeline, stuck_calls

LAYERS = 4
STEPS = 3
RUN = f"{TINY} --num-layers {LAYERS} --train-iters {STEPS}"
SHARDED = "--use-distributed-optimizer"
TENSOR = "--tensor-model-parallel-size 2"


def _record():
    timeline = Timeline()
    at_each_block(lambda: timeline.compute("forward"))
    inject(linear, "add_matmul", before=lambda *_: timeline.compute("weight gradient"))
    inject(linear, "linear", before=lambda *_: timeline.compute("matmul"))
    return strict.install(timeline=timeline)


def timelines(flags, ranks):
    run = train(f"{RUN} {flags}", ranks, before=_record).succeeded()
    strict.assert_keeps_order(run)
    return [timeline for _, timeline in run.results]


def test_each_blocks_forward_overlaps_the_gathers_of_all_later_blocks():
    for timeline in timelines(SHARDED, 2):
        assert timeline.overlapping("forward", "all_gather") == [3, 2, 1, 0] * STEPS


@pytest.mark.parametrize(("flag", "name"), [(SHARDED, "reduce_scatter"), ("", "all_reduce")])
def test_a_blocks_reduction_overlaps_the_backward_pass_of_the_block_before(flag, name):
    for timeline in timelines(flag, 2):
        in_flight = timeline.overlapping("weight gradient", name)  # four matrices a block
        assert in_flight == [n for n in (0, 1, 2, 2) for _ in range(4)] * STEPS


def test_a_sharded_block_runs_while_the_next_is_gathered_and_the_last_is_reduced():
    for timeline in timelines("--use-megatron-fsdp", 2):
        assert timeline.overlapping("forward", "all_gather") == [1, 1, 1, 0] * STEPS
        for name, counts in (("all_gather", (0, 1, 1, 0)), ("reduce_scatter", (0, 1, 1, 1))):
            in_flight = timeline.overlapping("weight gradient", name)
            assert in_flight == [n for n in counts for _ in range(4)] * STEPS


def test_a_routers_counts_of_the_whole_batch_do_not_wait_for_the_gathers():
    experts = "--num-experts 4 --moe-router-load-balancing-type global_aux_loss"
    for timeline in timelines(f"{SHARDED} {experts} --moe-aux-loss-coeff 0.1", 2):
        gathers = timeline.overlapping("forward", "all_gather")  # two buckets a block
        assert gathers == [6, 4, 2, 0] * STEPS


def test_without_overlap_nothing_is_in_flight_beside_any_arithmetic():
    for timeline in timelines(f"{SHARDED} --no-overlap", 2):
        assert timeline.beside and not any(calls for _, calls in timeline.beside)


def test_a_column_layers_backward_overlaps_each_collective_with_a_matmul():
    alternating = [0, 1] * 2 * LAYERS * STEPS  # a row layer, then a column layer
    for timeline in timelines(TENSOR, 2):
        assert timeline.overlapping("weight gradient", "all_reduce") == alternating
    for timeline in timelines(f"{TENSOR} --sequence-parallel", 2):
        assert timeline.overlapping("weight gradient", "reduce_scatter") == alternating
        assert sum(timeline.overlapping("matmul", "all_gather")) == sum(alternating)


def test_the_overlaps_hold_with_every_other_group_at_work():
    layout = f"{TENSOR} --sequence-parallel --pipeline-model-parallel-size 2 {SHARDED}"
    for rank, timeline in enumerate(timelines(f"{layout} --global-batch-size 8", 8)):
        assert timeline.overlapping("forward", "all_gather") == [1, 0, 0, 0] * STEPS
        if rank < 4:  # the first stage sends one microbatch while it runs the next
            assert timeline.overlapping("forward", "exchange")[:4] == [0, 0, 1, 1]


def crossed(waits):
    """Two ranks that call two groups in opposite orders."""
    ranks = [Timeline(), Timeline()]
    for timeline, order in zip(ranks, ("ab", "ba"), strict=True):
        for stream in order:
            number = timeline.post(f"all_reduce of {stream}", stream, [(0, 1)])
            if waits:
                timeline.wait(number)
    return ranks


def test_the_model_finds_an_order_that_deadlocks_across_groups():
    heads = [(0, "all_reduce of a"), (1, "all_reduce of b")]
    assert stuck_calls(crossed(waits=False), one_queue=False) == []
    assert stuck_calls(crossed(waits=False), one_queue=True) == heads
    assert set(heads) < set(stuck_calls(crossed(waits=True), one_queue=False))


def test_the_model_finds_two_ranks_that_both_send_first():
    ranks = [Timeline(), Timeline()]
    for me, timeline in enumerate(ranks):
        timeline.post("send", "pipeline", [(me, 1 - me, me)])
        timeline.post("receive", "pipeline", [(1 - me, me, 1 - me)])
    assert stuck_calls(ranks, one_queue=False) == [(0, "send"), (1, "send")]
