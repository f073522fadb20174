import os
import signal

from tests.launchers.holds import Holds
from tests.ranks import ROOT, assert_follows
from tests.runtime.commands import begin, finish, launch, reference_flags

SUBMIT = (
    f"{os.environ['RAY_PYTHON']} {ROOT}/examples/dlrover/submit.py --devices-per-node 2 "
    "--device-type CPU"
)
SETTINGS = {"PYTHONPATH": ROOT}


def test_the_reference_run_matches(tmp_path):
    assert_follows(launch(f"{SUBMIT} {reference_flags(tmp_path)}", **SETTINGS), "gpt2")


def test_a_killed_worker_is_restarted_and_ends_on_the_reference_curve(tmp_path):
    holds, run = Holds(tmp_path), tmp_path / "run"
    holds.at("iteration +8.*lm loss")
    flags = f"{reference_flags(tmp_path)} --save {run} --load {run} --save-interval 5"
    job = begin(f"{SUBMIT} {flags}", **holds.variables)
    os.kill(holds.wait(), signal.SIGKILL)
    outcome = finish(job)
    assert "resumed at iteration 5" in outcome.stdout, outcome
    outcome.stdout = outcome.stdout.partition("resumed at iteration 5")[2]
    assert_follows(outcome, "gpt2", steps=range(6, 21))


def test_a_wrong_flag_is_refused_before_ray_starts(tmp_path):
    launch(f"{SUBMIT} {reference_flags(tmp_path)} --lrr 1", **SETTINGS).refused("--lrr")
