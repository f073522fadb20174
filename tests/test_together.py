"""A few of the draws that `make soak` makes."""

from dataclasses import replace

import pytest

from tests.together.comparison import compare
from tests.together.draws import draw


@pytest.mark.parametrize("seed", [103, 104, 113])  # these have few ranks, and so are quick
def test_drawn_features_give_one_curve_on_three_layouts(seed):
    assert compare(replace(draw(seed), is_in_store=False), s3_server=None) == ""


def test_a_preset_with_a_teacher_resumes_from_a_store_without_its_flags(s3_server):
    drawn = replace(draw(118), is_in_store=True, repeats_flags=False)
    assert "--preset" in drawn.flags and "--teacher" in drawn.flags
    assert compare(drawn, s3_server) == ""


@pytest.mark.parametrize(
    "words",
    [
        "--experimental-attention-variant gdn",
        "--hybrid-layer-pattern",
        "--softmax-type learnable",
        "--attention-output-gate",
        "--moe-latent-size",
        "--value-embedding-freq",
        "--induction-embeddings",
        "--bigram-embeddings",
        "--qk-clip",
        "--teacher-layers",
        "--preset fast-llama",
    ],
)
def test_the_soak_draws_a_feature_both_on_a_disk_and_in_a_store(words):
    draws = [drawn for drawn in map(draw, range(200)) if words in drawn.flags]
    assert {drawn.is_in_store for drawn in draws} == {False, True}
