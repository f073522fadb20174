import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.arguments.flags.parallel import ParallelConfig
from megatron_lite.arguments.stages import split_layers
from megatron_lite.messages import UserError
from megatron_lite.parallel.layout import Layout

LAYOUT = "pipeline_model_parallel_layout"
V = {"pipeline_schedule": "zero-bubble-v"}


def counts(layers, stages, **flags):
    config = ParallelConfig(pipeline_model_parallel_size=stages, **flags)
    split = split_layers(layers, config.pipeline)
    return [[len(chunk.layers) for chunk in stage] for stage in split]


@given(st.integers(1, 16), st.integers(1, 4), st.integers(0, 40))
def test_chunks_hold_each_layer_once_in_order_and_stages_differ_by_one(stages, rounds, spare):
    layers = stages * rounds + spare
    config = ParallelConfig(
        pipeline_model_parallel_size=stages, num_virtual_stages_per_pipeline_rank=rounds
    )
    split = split_layers(layers, config.pipeline)
    by_depth = [chunk for row in zip(*split, strict=True) for chunk in row]
    assert [layer for chunk in by_depth for layer in chunk.layers] == list(range(layers))
    assert [chunk.is_first for chunk in by_depth] == [True] + [False] * (len(by_depth) - 1)
    assert [chunk.is_last for chunk in by_depth] == [False] * (len(by_depth) - 1) + [True]
    totals = [sum(len(chunk.layers) for chunk in stage) for stage in split]
    assert max(totals) - min(totals) <= 1


@given(st.integers(2, 16), st.integers(0, 40))
def test_a_v_holds_each_layer_once_down_the_stages_and_back(stages, spare):
    config = ParallelConfig(pipeline_model_parallel_size=stages, **V)
    split = split_layers(stages + spare, config.pipeline)
    down, up = zip(*split, strict=True)
    assert [n for chunk in down + up[::-1] for n in chunk.layers] == list(range(stages + spare))
    assert down[0].is_first and up[0].is_last


@given(st.integers(2, 4), st.integers(1, 3), st.data())
def test_a_layout_gives_each_chunk_its_layers_however_it_is_spelled(stages, rounds, data):
    sizes = data.draw(
        st.lists(st.integers(1, 4), min_size=stages * rounds, max_size=stages * rounds)
    )
    words = [data.draw(st.sampled_from(["t" * n, f"t*{n}", f"(t,)*{n}"])) for n in sizes]
    layout = data.draw(st.sampled_from(["E{}L", "'E, {}, L'"])).format("|".join(words))
    assert counts(sum(sizes), stages, **{LAYOUT: layout}) == [
        sizes[n::stages] for n in range(stages)
    ]


def test_deepseek_v3s_layout_is_that_of_megatrons_manual():
    config = ParallelConfig(pipeline_model_parallel_size=16, **{LAYOUT: "Et*3|(tt|)*29,m|L"})
    split = split_layers(61, config.pipeline, mtp_layers=1)
    sizes = [[len(chunk.layers) for chunk in stage] for stage in split]
    assert sizes == [[3, 2], *[[2, 2]] * 13, [2, 0], [2, 0]]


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
        (8, 2, {"num_virtual_stages_per_pipeline_rank": 4, **V}, "2 virtual stages, not 4"),
        (8, 2, {"num_layers_per_virtual_pipeline_stage": 4, **V}, "2 virtual stages, not 1"),
        (8, 2, {"decoder_last_pipeline_num_layers": 1, **V}, "both ends of the model"),
        (4, 2, {LAYOUT: "Ett|ttL", **V}, "4 chunks"),
        (4, 2, {LAYOUT: "Ett|tL"}, "has 3 of t, but --num-layers is 4"),
        (4, 2, {LAYOUT: "Ett|ttmL"}, "has 1 of m, but --mtp-num-layers is 0"),
        (4, 2, {LAYOUT: "Et|t|ttL"}, "has 3 chunks; give as many to each of 2"),
        (4, 3, {LAYOUT: "Ett||ttL"}, "stage 1 would hold nothing"),
        (4, 2, {LAYOUT: "tt|ttEL"}, "is not E, then t"),
        (4, 2, {LAYOUT: "E((t)*2|)*2L"}, "is not E, then t"),
        (4, 2, {LAYOUT: "E(t|)*999999999L"}, "repeat them less"),
        (4, 2, {LAYOUT: "Ett|ttL", "account_for_loss_in_pipeline_split": True}, "keep one"),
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
