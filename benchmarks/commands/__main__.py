"""Time each tool and public call on a small input and on ten times that, beside its peer.

    python -m benchmarks.commands [ROW ...]

Each figure comes from a new process with one thread, and includes its start-up.
"""

import argparse
import compileall
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.commands.inputs import Inputs
from benchmarks.commands.rows import ROWS, Job
from benchmarks.measure import ROOT

SCALES = (1, 10)
MOST_GROWTH = 13
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "RAYON_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "PYTHONPATH": str(ROOT),
}
HEADER = """\
| Row | Large input | CPU s | Growth | Growth without imports | Peak MB | Peer | Peer's CPU s \
| Peer's peak MB | Speed-up | Wall s: ours, peer's |
|---|---|---|---|---|---|---|---|---|---|---|"""


class Cost(NamedTuple):
    """What one command took."""

    cpu: float  # seconds, with those of its children
    work: float  # the part of `cpu` that was not spent on importing or on exiting
    wall: float
    megabytes: float  # the peak resident memory of its largest process


def cost_of(command: str, stdin: Path | None, folder: Path) -> Cost:
    """Run a command in an empty folder, which takes whatever it writes."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    report = folder / "cost.json"
    before = os.times()
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.commands.metered", str(report), *command.split()],
        cwd=folder,
        env=os.environ | ENVIRONMENT | {"HF_HOME": str(folder / "cache")},
        input=stdin.read_text() if stdin else "",
        capture_output=True,
        text=True,
    )
    wall = time.perf_counter() - started
    after = os.times()
    if done.returncode:
        raise SystemExit(f"{done.stderr[-3000:]}\n{command}\nended with status {done.returncode}")
    (folder / "stdout").write_text(done.stdout)
    user = after.children_user - before.children_user
    system = after.children_system - before.children_system
    return Cost(cpu=user + system, wall=wall, **json.loads(report.read_text()))


def measure(job: Job, rounds: int, folder: Path) -> list[Cost]:
    """The cost of our command and of any peer's. They take turns, and the quickest round counts."""
    commands = {"ours": job.ours}
    if job.peer:
        commands["peer"] = job.peer
    costs: dict[str, list[Cost]] = {side: [] for side in commands}
    for _ in range(rounds):
        for side, command in commands.items():
            costs[side].append(cost_of(command, job.stdin, folder / side))
    return [min(each) for each in costs.values()]


def table_line(name: str, job: Job, small: list[Cost], large: list[Cost]) -> str:
    """One row of the table. A pair is for the small and the large input, and a miss is bold."""
    ours, *peers = zip(small, large, strict=True)
    cells = [
        f"`{name}`",
        job.size,
        _pair(ours, "cpu", ".1f"),
        _growth(ours, "cpu"),
        _growth(ours, "work"),
        _pair(ours, "megabytes", ",.0f"),
        job.peer_name,
    ]
    if peers:
        (peer,) = peers
        speed_ups = [theirs.cpu / own.cpu for own, theirs in zip(ours, peer, strict=True)]
        cells.append(_pair(peer, "cpu", ".1f"))
        cells.append(_pair(peer, "megabytes", ",.0f"))
        cells.append(" → ".join(_bold_if(each < 1, f"{each:.2f}") for each in speed_ups))
    else:
        cells += ["", "", ""]
    cells.append(", ".join(f"{cost.wall:.1f}" for cost in large))
    return f"| {' | '.join(cells)} |"


def _pair(costs: tuple[Cost, Cost], field: str, style: str) -> str:
    return " → ".join(format(getattr(cost, field), style) for cost in costs)


def _growth(costs: tuple[Cost, Cost], field: str) -> str:
    small, large = (getattr(cost, field) for cost in costs)
    return _bold_if(large > MOST_GROWTH * small, f"{large / small:.1f}")


def _bold_if(is_miss: bool, text: str) -> str:
    return f"**{text}**" if is_miss else text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"by default all of: {', '.join(ROWS)}")
    parser.add_argument("--rounds", type=int, default=1, help="of which the quickest is shown")
    parser.add_argument("--scale", type=int, default=1, help="multiplies both sizes of input")
    parser.add_argument("--seed", type=int, default=0, help="of the inputs")
    parser.add_argument("--folder", type=Path, help="keeps the inputs and the last row's outputs")
    given = parser.parse_args()
    unknown = [name for name in given.rows if name not in ROWS]
    if unknown:
        parser.error(f"there is no row {unknown[0]}; choose from {', '.join(ROWS)}")

    # The peers' bytecode is cached, and so must ours be.
    compileall.compile_dir(ROOT / "megatron_lite", quiet=1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = (given.folder or Path(scratch)).resolve()
        if any(map(str.isspace, f"{folder}{ROOT}")):
            parser.error(f"the commands cannot have a space in {folder} or in {ROOT}")
        inputs = Inputs(folder / f"seed-{given.seed}", given.seed)
        print(HEADER)
        for name in given.rows or ROWS:
            jobs = [ROWS[name](inputs, given.scale * scale) for scale in SCALES]
            small, large = (measure(job, given.rounds, folder) for job in jobs)
            print(table_line(name, jobs[-1], small, large), flush=True)


if __name__ == "__main__":
    main()
