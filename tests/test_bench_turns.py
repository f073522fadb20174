"""The turns that the speed benchmark's contenders take."""

import signal
import sys

import pytest

from benchmarks import measure

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CPU time is read from /proc")

STEP_SECONDS = 0.02
CONTENDER = f"""
import sys, time, types
sys.modules["torch"] = types.SimpleNamespace(cuda=types.SimpleNamespace(is_initialized=bool))
for step in range(int(sys.argv[-1])):
    end = time.process_time() + {STEP_SECONDS}
    while time.process_time() < end:
        pass
    print("elapsed time", flush=True)
"""


@pytest.fixture
def command(tmp_path):
    (tmp_path / "contender.py").write_text(CONTENDER)
    return measure.Command(["contender"], environment={"PYTHONPATH": str(tmp_path)})


def test_a_turn_of_several_steps_gives_the_time_of_one(command):
    for result in measure.race([command, command], timed_turns=3, turn_steps=10):
        assert len(result.timed) == 3
        assert result.in_cpu_time().step_seconds == pytest.approx(STEP_SECONDS, rel=0.5)


def test_a_contender_that_runs_during_the_turn_of_another_voids_the_race(command, monkeypatch):
    monkeypatch.setattr(signal, "SIGSTOP", signal.SIGCONT)
    with pytest.raises(SystemExit, match="contender ran during another's turn"):
        measure.race([command, command], timed_turns=3, turn_steps=25)
