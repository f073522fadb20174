"""Saying where each rank stood when one was lost, and which one that is."""

import traceback
from collections.abc import Sequence
from pathlib import Path

PACKAGE = str(Path(__file__).parent.parent)
WAITS_HERE = ("comm.py", "groups.py", "rendezvous.py", "supervisor.py")
LOOP, DEEPEST_STACK = "pretrain_gpt.py", 40
WAITS = "waits for another rank"


def place_of(stack: traceback.StackSummary, verb: str | None = None) -> str:
    """Where a rank is. One that is not held up by the others gives its whole stack."""
    ours = [f for f in stack if f.filename.startswith(PACKAGE) or f.filename.endswith(LOOP)]
    waits = any(frame.filename.endswith(WAITS_HERE) for frame in ours[-1:])
    verb = verb or (WAITS if waits else "hangs")
    ours = [frame for frame in ours if not frame.filename.endswith(WAITS_HERE)]
    steps = [f"{f.name} ({Path(f.filename).name}:{f.lineno})" for f in reversed(ours[-3:])]
    frames = [] if verb == WAITS else reversed(stack[-DEEPEST_STACK:])
    lines = "".join(f"\n      {f.filename}:{f.lineno} in {f.name}" for f in frames)
    return f"{verb} in {', from '.join(steps)}{lines}"


def describe(places: Sequence[str | None], hosts: Sequence[str]) -> str:
    """A line for each place, with those at fault first. None is a rank that gave no answer."""
    ranks: dict[str, list[str]] = {}
    for rank, place in enumerate(places):
        place = place or "does not answer: it is dead, frozen or cut off"
        ranks.setdefault(place, []).append(f"rank {rank} on {hosts[rank]}")
    order = sorted(ranks, key=lambda place: (place.startswith(WAITS), len(ranks[place])))
    return "".join(f"\n  {', '.join(ranks[place])}: {place}" for place in order)
