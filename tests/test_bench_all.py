"""`make bench-all` covers every tool. Nothing is timed here."""

import inspect
from pathlib import Path
from unittest.mock import Mock

import pytest

from tests.ranks import ROOT

rows = pytest.importorskip("benchmarks.commands.rows")


class NamesOnly:
    """Stands in for the inputs, and writes none."""

    def __getattr__(self, name):
        return Mock(return_value=Path(name))


JOBS = [make(NamesOnly(), 1) for make in rows.ROWS.values()]


def test_each_tool_but_the_launcher_has_a_row():
    timed = {Path(job.ours.split()[0]).name for job in JOBS}
    assert {path.name for path in (ROOT / "tools").glob("*.py")} - timed == {"torchrun.py"}


def test_each_function_of_a_row_takes_the_arguments_that_it_is_given():
    commands = [command.split() for job in JOBS for command in (job.ours, job.peer) if command]
    calls = [words for words in commands if not words[0].endswith(".py")]
    assert len(calls) > len(JOBS)
    for target, *arguments in calls:
        module, function = target.split(":")
        inspect.signature(getattr(pytest.importorskip(module), function)).bind(*arguments)
