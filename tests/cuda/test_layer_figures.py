"""Each layer's figures and each source's loss on the GPU's path, with and without CUDA graphs."""

import pytest
import torch

from tests import ranks
from tests.cuda.helpers import (
    EAGER,
    FSDP,
    MASKED,
    NO_DROPOUT,
    NO_GRAPHS,
    PIPELINE,
    SHARDED,
    TINY,
    saved_tensors,
    with_values,
)
from tests.training.helpers import details_of

# Steps 1, 3 and 6 have a log line. The others run another graph, and stay on the device till then.
SIX_STEPS = f"""{TINY} {NO_DROPOUT} --train-iters 6 --log-interval 3 --seq-length 32
    --global-batch-size 8 --data-path 2 a_text_document 1 b_text_document"""


@pytest.mark.parametrize(
    ("count", "flags"),
    [
        (1, "--bf16"),
        (1, f"{EAGER} {MASKED} --qk-clip --eval-iters 1 --eval-interval 4"),
        (2, f"{EAGER} --bf16 {SHARDED}"),
        (2, f"{EAGER} --bf16 {FSDP}"),
        (2, f"{EAGER} {PIPELINE} 2"),
    ],
)
def test_graphs_change_no_figure_and_the_flag_changes_no_weight(count, flags, tmp_path):
    flags = f"{SIX_STEPS} {flags} --save {tmp_path}"
    run = with_values(f"{flags}/graphs --log-layers", count)
    assert "CUDA graphs: captured" in run.stdout
    with_values(f"{flags}/plain --log-layers {NO_GRAPHS}", count)
    with_values(f"{flags}/unwatched", count)

    figures = details_of(tmp_path / "graphs")
    assert (6, "max attention logit/layer 1") in figures
    assert figures == details_of(tmp_path / "plain")
    expected = saved_tensors(tmp_path / "unwatched", "weight")
    for name, weights in saved_tensors(tmp_path / "graphs", "weight").items():
        assert torch.equal(weights, expected[name]), name


def test_the_figures_are_those_of_a_cpu(tmp_path):
    flags = f"{SIX_STEPS} --log-layers --save {tmp_path}"
    with_values(f"{flags}/gpu {EAGER}")
    ranks.train(f"{flags}/cpu").succeeded()
    assert details_of(tmp_path / "gpu") == pytest.approx(details_of(tmp_path / "cpu"), rel=1e-3)
