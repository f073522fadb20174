import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.parallel import specs as shards

sizes = st.integers(1, 5)


@st.composite
def specs_of_all_ranks(draw):
    ranks, width, kind = draw(sizes), draw(sizes), draw(st.sampled_from("rcvw"))
    if kind == "w":  # whole, in any number of dimensions
        return [shards.replicated(tuple(draw(st.lists(sizes, max_size=4))), summed=False)]
    if kind == "r":
        sections = [ranks * n for n in draw(st.lists(sizes, min_size=1, max_size=3))]
        rest = draw(st.sampled_from([(), (width,)]))
        return [shards.split_rows(sections, rest, rank, ranks) for rank in range(ranks)]
    if kind == "c":
        rows = draw(sizes)
        return [shards.split_columns(rows, width * ranks, rank, ranks) for rank in range(ranks)]
    tokens, multiple = draw(st.integers(1, 30)), draw(st.integers(1, 8))
    return [shards.split_vocabulary(tokens, width, multiple, rank, ranks) for rank in range(ranks)]


@given(specs_of_all_ranks(), st.lists(st.integers(0, 80), max_size=4))
def test_flat_ranges_of_all_ranks_cover_each_element_once_and_in_order(specs, cuts):
    whole = np.arange(math.prod(specs[0].global_shape)).reshape(specs[0].global_shape)
    seen = np.zeros_like(whole)
    for spec in specs:
        local = np.concatenate([whole[box.index()].ravel() for box in spec.boxes])
        edges = sorted({0, *cuts, int(np.prod(spec.local_shape))})
        for first, stop in zip(edges, edges[1:], strict=False):  # noqa: RUF007
            pieces = list(spec.pieces(first, stop))
            assert len(pieces) <= max(1, 2 * whole.ndim - 1) * len(spec.boxes)
            for offset, box in pieces:
                seen[box.index()] += 1
                assert (whole[box.index()].ravel() == local[offset : offset + box.size]).all()
    assert (seen == 1).all()


def test_the_vocabulary_is_padded_as_megatrons_is():
    specs = [shards.split_vocabulary(50_257, 8, 128, rank, 8) for rank in range(8)]
    assert sum(spec.local_shape[0] for spec in specs) == 51_200
    assert sum(spec.boxes[0].shape[0] for spec in specs) == 50_257


boxes = st.builds(shards.Box, st.tuples(sizes, sizes), st.tuples(st.integers(0, 5), sizes))


@given(st.lists(boxes, max_size=8), boxes)
def test_an_index_of_boxes_finds_what_trying_them_all_finds(indexed, wanted):
    overlaps = enumerate(box.overlap(wanted) for box in indexed)
    expected = [(number, overlap) for number, overlap in overlaps if overlap]
    assert list(shards.BoxIndex(indexed).overlaps(wanted)) == expected
