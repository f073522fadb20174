"""A teacher beside its student, on the CUDA path."""

import pytest

from tests import ranks as on_cpu
from tests.cuda.helpers import EAGER, NO_DROPOUT, TINY, with_values


def test_a_student_has_the_cpu_paths_losses_with_graphs(tmp_path):
    flags = f"{TINY} {EAGER} {NO_DROPOUT} --train-iters 5"
    on_cpu.train(f"{flags} --lr 0.02 --save {tmp_path}").succeeded()
    flags += f" --teacher {tmp_path} --seed 2"
    expected = on_cpu.train(flags).succeeded()
    actual = with_values(flags)
    assert "CUDA graphs: captured" in actual.stdout
    assert len(actual.figures("distillation loss")) == 5
    for name in ("lm loss", "distillation loss"):
        assert actual.figures(name) == pytest.approx(expected.figures(name), abs=1e-4)
