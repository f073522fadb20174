"""`make gpu-check` outside the simulated driver, as a machine with real GPUs starts it."""

from tests.ranks import ROOT
from tests.runtime.commands import PYTHON, begin, finish


def test_a_row_is_compared_on_the_cpu_and_reported(tmp_path):
    report = tmp_path / "report.txt"
    command = f"{PYTHON} -m tests.gpu_check --device cpu --only 'own model' --report {report}"
    finish(begin(command, cwd=ROOT)).succeeded()
    assert "passed" in report.read_text()
