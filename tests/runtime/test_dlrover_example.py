"""What examples/dlrover/submit.py does before it starts Ray. tests/launchers has the rest."""

import runpy
import sys

import pytest

from tests.ranks import GPT2, ROOT, Job

SUBMIT = str(ROOT / "examples/dlrover/submit.py")


def _submit_without_ray(flags):
    sys.modules["ray"] = None  # so that importing it fails, and no cluster can start
    sys.argv = [SUBMIT, *flags.split()]
    with pytest.raises(SystemExit) as ending:
        runpy.run_path(SUBMIT, run_name="__main__")
    return ending.value.code


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--lrr 1", "unknown flag --lrr"),
        ("--nodes 3 --tensor-model-parallel-size 2", "--tensor-model-parallel-size 2"),
        ("--nodes 2 --tensor-model-parallel-size 2", "this needs DLRover and Ray"),
    ],
)
def test_the_flags_are_checked_against_the_jobs_size_before_ray_is_needed(flags, words):
    (message,) = Job(1, _submit_without_ray, f"{GPT2} {flags}").wait(90).succeeded().results
    assert message.startswith("error: ") and words in message
