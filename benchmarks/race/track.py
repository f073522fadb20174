"""Running the race's contenders, each on one thread, and reading their curves."""

import json
import math
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from benchmarks.measure import ROOT

Curve = list[tuple[float, float]]  # seconds of training, and the validation loss by then


@dataclass(frozen=True)
class Track:
    """A folder with a corpus. It keeps each curve, so that a race that is stopped can go on."""

    folder: Path

    def ours(self, flags: str, seed: int) -> Curve:
        return self._curve("ours", f"{flags} --seed {seed}")

    def peer(self, flags: str, seed: int) -> Curve:
        return self._curve("peer", f"{flags} --seed {seed}")

    def _curve(self, contender: str, flags: str) -> Curve:
        words = shlex.split(flags)
        key = shlex.join([contender, *words])
        if key not in self._finished():
            command = [sys.executable, "-m", f"benchmarks.race.{contender}", self.folder, *words]
            environment = os.environ | {"OMP_NUM_THREADS": "1"}
            output = subprocess.check_output(command, cwd=ROOT, env=environment)
            with self._results.open("a") as file:
                print(json.dumps({key: json.loads(output)}), file=file)
        return self._finished()[key]

    def _finished(self) -> dict[str, Curve]:
        self._results.touch()
        curves = {}
        for line in self._results.read_text().splitlines():
            curves |= json.loads(line)
        return curves

    @property
    def _results(self) -> Path:
        return self.folder / "curves.jsonl"


def seconds_to(target: float, curve: Curve) -> float:
    """When a curve reaches a loss, if between two validations it falls in a straight line."""
    for (start, before), (end, after) in pairwise([curve[0], *curve]):
        if after <= target:
            return end - (end - start) * (target - after) / (before - after or 1)
    return math.inf
