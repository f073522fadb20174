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
    assert "no value was compared" in report and "NCCL 2." in report and "tokens/s" in report
    assert len(re.findall(r" ran +\d+ s$", report, re.MULTILINE)) >= 25 and "passed" not in report
