"""`make gpu-check` under the simulated driver, where every row runs and no value is compared."""

import re

import pytest
import torch

from tests.ranks import ROOT
from tests.runtime.commands import PYTHON, begin, finish


@pytest.mark.skipif(torch.__version__ >= "2.12", reason="slow, so only on the oldest torch")
def test_every_row_runs_and_the_report_says_that_it_is_a_rehearsal(tmp_path):
    path = tmp_path / "report.txt"
    run = finish(begin(f"{PYTHON} -m tests.gpu_check --report {path}", cwd=ROOT), timeout=3600)
    report = path.read_text()
    assert run.codes == [0], report
    assert "no value was compared" in report
    assert "NCCL 2." in report
    assert "tokens/s" in report
    rows_that_ran = re.findall(r" ran +\d+ s$", report, re.MULTILINE)
    assert len(rows_that_ran) >= 25
    assert "passed" not in report
