"""Pipeline schedules, as a list of actions for each stage.

Only the order of each stage's passes is chosen. The traffic follows from it: lay all passes on one
timeline, and let sender and receiver both post a message at the moment its pass ends. Every rank
then posts in the order of that one clock, so nothing needs a tag and nothing can deadlock.
"""

from collections import defaultdict, deque
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

FORWARD_TIME, BACKWARD_TIME = 1, 2


class Pass(NamedTuple):
    chunk: int  # among the stage's own
    microbatch: int
    backward: bool = False


@dataclass(frozen=True)
class Exchange:
    """Messages posted together: (peer stage, the pass here that made or will use the tensor)."""

    sends: tuple[tuple[int, Pass], ...]
    receives: tuple[tuple[int, Pass], ...]


Action = Pass | Exchange


@lru_cache(maxsize=4)
def schedule(stages: int, chunks: int, microbatches: int, training: bool) -> list[list[Action]]:
    """Each stage's actions for one global batch: 1F1B, or forward passes alone."""
    ends = pass_times(stages, chunks, microbatches, training)
    traffic: list[dict[int, tuple[list, list]]] = [
        defaultdict(lambda: ([], [])) for _ in range(stages)
    ]
    for (stage, work), end in ends.items():
        peer, consumer = _neighbour(stage, work, stages, -1 if work.backward else 1)
        if 0 <= consumer.chunk < chunks:
            traffic[stage][end][0].append((peer, work))
            traffic[peer][end][1].append((stage, consumer))
    timed: list[list[tuple[float, Action]]] = [
        [(time + 0.5, Exchange(tuple(out), tuple(back))) for time, (out, back) in each.items()]
        for each in traffic
    ]
    for (stage, work), end in ends.items():
        timed[stage].append((end, work))
    return [[action for _, action in sorted(each, key=lambda pair: pair[0])] for each in timed]


@lru_cache(maxsize=4)
def pass_times(
    stages: int, chunks: int, microbatches: int, training: bool
) -> dict[tuple[int, Pass], int]:
    """When each stage's passes end, if each starts as soon as its input exists."""
    orders = [_order(stage, stages, chunks, microbatches, training) for stage in range(stages)]
    ends: dict[tuple[int, Pass], int] = {}
    queues, clocks = [deque(order) for order in orders], [0] * stages
    while any(queues):
        placed = len(ends)
        for stage, queue in enumerate(queues):
            while queue:
                work = queue[0]
                source = _neighbour(stage, work, stages, 1 if work.backward else -1)
                ready = ends.get(source) if 0 <= source[1].chunk < chunks else 0
                if ready is None:
                    break
                duration = BACKWARD_TIME if work.backward else FORWARD_TIME
                clocks[stage] = ends[stage, queue.popleft()] = max(clocks[stage], ready) + duration
        assert len(ends) > placed, "the stages' orders wait for each other"
    return ends


def warmup_passes(stage: int, stages: int, chunks: int, microbatches: int) -> int:
    """Forward passes before a stage starts to alternate. It holds one more than this at most."""
    later = stages - stage - 1
    return min(later if chunks == 1 else 2 * later + (chunks - 1) * stages, chunks * microbatches)


@lru_cache(maxsize=1024)
def in_flight(stage: int, stages: int, chunks: int, microbatches: int) -> set[tuple[int, ...]]:
    """Each state that a stage passes through: how many microbatches of each chunk it holds."""
    held, states = [0] * chunks, set()
    for work in _order(stage, stages, chunks, microbatches, True):
        held[work.chunk] += -1 if work.backward else 1
        states.add(tuple(held))
    return states


def _order(stage: int, stages: int, chunks: int, microbatches: int, training: bool) -> list[Pass]:
    # Microbatches go through the chunks in rounds of one for each stage. A short last round is
    # planned as a full one, and the passes that do not exist are left out.
    rounds = [range(first, first + stages) for first in range(0, microbatches, stages)]
    order = [Pass(chunk, m) for group in rounds for chunk in range(chunks) for m in group]
    if training:
        backwards = [Pass(chunks - 1 - work.chunk, work.microbatch, True) for work in order]
        warmup = warmup_passes(stage, stages, chunks, len(rounds) * stages)
        steady = [work for pair in zip(order[warmup:], backwards, strict=False) for work in pair]
        order = order[:warmup] + steady + backwards[len(order) - warmup :]
    return [work for work in order if work.microbatch < microbatches]


def _neighbour(stage: int, work: Pass, stages: int, step: int) -> tuple[int, Pass]:
    """The same pass, `step` chunks deeper in the model."""
    chunk, peer = divmod(work.chunk * stages + stage + step, stages)
    return peer, Pass(chunk, work.microbatch, work.backward)
