"""A few of the draws that `make soak` makes."""

import pytest

from tests import together


@pytest.mark.parametrize("seed", range(4))
def test_drawn_features_give_one_curve_on_three_layouts(seed):
    assert together.check(seed) == ""
