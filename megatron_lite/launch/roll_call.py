"""Saying where each rank stood when one was lost, and which one that is."""

import traceback
from collections.abc import Sequence
from pathlib import Path

PACKAGE = str(Path(__file__).parent.parent)
WAITS_HERE = ("comm.py", "groups.py", "rendezvous.py", "supervisor.py")
WAITS = "waits for another rank"


def place_of(stack: traceback.StackSummary, verb: str | None = None) -> str:
    """A rank's innermost steps within this library, and whether it is held up by the others."""
    ours = [f for f in stack if f.filename.startswith(PACKAGE) or f.name == "pretrain"]
    waits = any(frame.filename.endswith(WAITS_HERE) for frame in ours[-1:])
    ours = [frame for frame in ours if not frame.filename.endswith(WAITS_HERE)]
    steps = [f"{f.name} ({Path(f.filename).name}:{f.lineno})" for f in reversed(ours[-3:])]
    return f"{verb or (WAITS if waits else 'hangs')} in {', from '.join(steps)}"


def describe(places: Sequence[str | None], hosts: Sequence[str]) -> str:
    """A line for each place, with those at fault first. None is a rank that gave no answer."""
    ranks: dict[str, list[str]] = {}
    for rank, place in enumerate(places):
        place = place or "does not answer: it is dead, frozen or cut off"
        ranks.setdefault(place, []).append(f"rank {rank} on {hosts[rank]}")
    order = sorted(ranks, key=lambda place: (place.startswith(WAITS), len(ranks[place])))
    return "".join(f"\n  {', '.join(ranks[place])}: {place}" for place in order)
