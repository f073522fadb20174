import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.flags.parallel import ParallelConfig
from megatron_lite.layout.ranks import Layout
from megatron_lite.layout.stages import split_layers
from megatron_lite.messages import UserError


def counts(layers, stages, **flags):
    split = split_layers(layers, ParallelConfig(pipeline_model_parallel_size=stages, **flags))
    return [[len(chunk.layers) for chunk in stage] for stage in split]


@given(st.integers(1, 16), st.integers(1, 4), st.integers(0, 40))
def test_chunks_hold_each_layer_once_in_order_and_stages_differ_by_one(stages, rounds, spare):
    layers = stages * rounds + spare
    config = ParallelConfig(
        pipeline_model_parallel_size=stages, num_virtual_stages_per_pipeline_rank=rounds
    )
    split = split_layers(layers, config)
    by_depth = [chunk for row in zip(*split, strict=True) for chunk in row]
    assert [layer for chunk in by_depth for layer in chunk.layers] == list(range(layers))
    assert [chunk.is_first for chunk in by_depth] == [True] + [False] * (len(by_depth) - 1)
    assert [chunk.is_last for chunk in by_depth] == [False] * (len(by_depth) - 1) + [True]
    totals = [sum(len(chunk.layers) for chunk in stage) for stage in split]
    assert max(totals) - min(totals) <= 1


def test_megatrons_flags_lighten_the_first_and_last_stage():
    ends = {"decoder_first_pipeline_num_layers": 1, "decoder_last_pipeline_num_layers": 3}
    assert counts(12, 4, **ends) == [[1], [4], [4], [3]]
    both = {
        "account_for_embedding_in_pipeline_split": True,
        "account_for_loss_in_pipeline_split": True,
    }
    assert counts(14, 4, **both) == [[3], [4], [4], [3]]
    assert counts(6, 2, **both, num_layers_per_virtual_pipeline_stage=2) == [[1, 2], [2, 1]]


@pytest.mark.parametrize(
    ("layers", "stages", "flags", "words"),
    [
        (3, 4, {}, "--num-layers 3"),
        (8, 2, {"decoder_first_pipeline_num_layers": 9}, "with 9 at its ends"),
        (12, 2, {"num_layers_per_virtual_pipeline_stage": 4}, "use 1, 2, 3 or 6"),
        (4, 2, {"num_virtual_stages_per_pipeline_rank": 3}, "rank 2"),
    ],
)
def test_a_split_that_cannot_work_is_refused(layers, stages, flags, words):
    with pytest.raises(UserError, match=words):
        counts(layers, stages, **flags)


def test_ranks_are_ordered_tensor_context_data_pipeline():
    layout = Layout(tensor=2, context=2, data=2, pipeline=3)
    assert layout.groups("tensor")[1] == (2, 3)
    assert layout.groups("context")[1] == (1, 3)
    assert layout.groups("replicas")[1] == (1, 3, 5, 7)
    assert layout.groups("pipeline")[1] == (1, 9, 17)
    assert {(1, 17), (9,)} <= set(layout.groups("ends"))
