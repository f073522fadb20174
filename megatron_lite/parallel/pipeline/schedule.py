"""Pipeline schedules, as a list of actions for each stage.

Only the order of each stage's passes is chosen. The traffic follows from it: lay all passes on one
timeline, and let sender and receiver both post a message at the moment its pass ends. Every rank
then posts in the order of that one clock, so nothing needs a tag and nothing can deadlock.
"""

from collections import defaultdict, deque
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from megatron_lite.config.parallel import ONE_F_ONE_B, ZERO_BUBBLE, ZERO_BUBBLE_V
from megatron_lite.parallel.pipeline.stages import stages_by_depth

# A backward pass makes the weights' gradients too, unless the schedule has passes for those.
FORWARD, BACKWARD, WEIGHTS = "F", "B", "W"


class Pass(NamedTuple):
    chunk: int  # among the stage's own
    microbatch: int
    kind: str = FORWARD


@dataclass(frozen=True)
class Exchange:
    """Messages posted together: (peer stage, the pass here that made or will use the tensor)."""

    sends: tuple[tuple[int, Pass], ...]
    receives: tuple[tuple[int, Pass], ...]


Action = Pass | Exchange


class Pipeline(NamedTuple):
    """The work of one global batch."""

    stages: int
    chunks: int  # on each stage
    microbatches: int
    schedule: str = ONE_F_ONE_B
    training: bool = True

    @property
    def defers_weights(self) -> bool:
        return self.training and self.schedule != ONE_F_ONE_B

    def duration(self, work: Pass) -> int:
        return 2 if work.kind == BACKWARD and not self.defers_weights else 1

    def order(self, stage: int) -> list[Pass]:
        """A schedule may plan more microbatches than there are. Those are left out."""
        passes = SCHEDULES[self.schedule](stage, self.stages, self.chunks, self.microbatches)
        existing = (work for work in passes if work.microbatch < self.microbatches)
        return [work for work in existing if self.training or work.kind == FORWARD]

    def consumer(self, stage: int, work: Pass) -> tuple[int, Pass] | None:
        """The pass that takes this one's result, and its stage."""
        holders = stages_by_depth(self.stages, self.chunks, self.schedule)
        depth = holders.index(stage, work.chunk * self.stages)
        depth += 1 if work.kind == FORWARD else -1
        if work.kind == WEIGHTS or not 0 <= depth < len(holders):
            return None
        return holders[depth], Pass(depth // self.stages, work.microbatch, work.kind)


def one_forward_one_backward(stage: int, stages: int, chunks: int, microbatches: int) -> list[Pass]:
    """Megatron's. With several chunks it is interleaved, in rounds of a microbatch a stage."""
    rounds = [range(first, first + stages) for first in range(0, microbatches, stages)]
    forwards = [Pass(chunk, m) for group in rounds for chunk in range(chunks) for m in group]
    backwards = [Pass(chunks - 1 - work.chunk, work.microbatch, BACKWARD) for work in forwards]
    later = stages - stage - 1
    warmup = min(later if chunks == 1 else 2 * later + (chunks - 1) * stages, len(forwards))
    steady = [work for pair in zip(forwards[warmup:], backwards, strict=False) for work in pair]
    return forwards[:warmup] + steady + backwards[len(forwards) - warmup :]


def zero_bubble(stage: int, stages: int, chunks: int, microbatches: int) -> list[Pass]:
    """ZB-H1: stage n runs n passes behind with its weights, and catches up where 1F1B idles."""
    order, owed = [], deque[Pass]()
    for work in one_forward_one_backward(stage, stages, chunks, microbatches):
        order.append(work)
        if work.kind == BACKWARD and work.microbatch < microbatches:
            owed.append(work._replace(kind=WEIGHTS))
            order += [owed.popleft()] if len(owed) > stage else []
    return [*order, *owed]


def zero_bubble_v(stage: int, stages: int, chunks: int, microbatches: int) -> list[Pass]:
    """ZB-V: a microbatch goes down the stages in chunk 0, and back up them in chunk 1."""
    count, below = max(microbatches, 2 * stages - 1), stages - stage
    filling = "F0 " * (2 * below - 1) + "F1 F0 " * stage + "F1 B1 W1 " * below
    steady = "F0 B0 W0 F1 B1 W1 " * (count - stages)
    draining = "B0 B1 " * stage + "B0 W0 " * below + "W1 " * stage + "W0 " * stage
    order, done = [], defaultdict[str, int](int)
    for name in (filling + steady + draining).split():
        order.append(Pass(int(name[1]), done[name], name[0]))
        done[name] += 1
    return order


SCHEDULES = {
    ONE_F_ONE_B: one_forward_one_backward, ZERO_BUBBLE: zero_bubble, ZERO_BUBBLE_V: zero_bubble_v,
}  # fmt: skip


@lru_cache(maxsize=4)
def pass_times(pipeline: Pipeline) -> dict[tuple[int, Pass], int]:
    """When each stage's passes end, if each starts as soon as its input exists."""
    queues = [deque(pipeline.order(stage)) for stage in range(pipeline.stages)]
    consumers = {(n, work): pipeline.consumer(n, work) for n, q in enumerate(queues) for work in q}
    sources = {consumer: source for source, consumer in consumers.items()}
    ends: dict[tuple[int, Pass], int] = {}
    clocks = [0] * pipeline.stages
    while any(queues):
        placed = len(ends)
        for stage, queue in enumerate(queues):
            while queue:
                source = sources.get((stage, queue[0]))
                if (ready := ends.get(source) if source else 0) is None:
                    break
                clocks[stage] = max(clocks[stage], ready) + pipeline.duration(queue[0])
                ends[stage, queue.popleft()] = clocks[stage]
        assert len(ends) > placed, "the stages' orders wait for each other"
    return ends


@lru_cache(maxsize=4)
def actions_of(pipeline: Pipeline) -> list[list[Action]]:
    """Each stage's passes, with its messages to and from other stages between them."""
    ends = pass_times(pipeline)
    traffic: list[dict[int, tuple[list, list]]] = [
        defaultdict(lambda: ([], [])) for _ in range(pipeline.stages)
    ]
    for (stage, work), end in ends.items():
        peer, consumer = pipeline.consumer(stage, work) or (stage, work)
        if peer != stage:
            traffic[stage][end][0].append((peer, work))
            traffic[peer][end][1].append((stage, consumer))
    timed: list[list[tuple[float, Action]]] = [
        [(time + 0.5, Exchange(tuple(out), tuple(back))) for time, (out, back) in each.items()]
        for each in traffic
    ]
    for (stage, work), end in ends.items():
        timed[stage].append((end, work))
    return [[action for _, action in sorted(each, key=lambda pair: pair[0])] for each in timed]


@lru_cache(maxsize=1024)
def in_flight(pipeline: Pipeline, stage: int) -> set[tuple[int, ...]]:
    """Each state that a stage passes through: how many microbatches of each chunk await their
    backward pass, and then how many of each await their weights' pass."""
    held, states = [0] * 2 * pipeline.chunks, set()
    for work in pipeline.order(stage):
        if work.kind != WEIGHTS:
            held[work.chunk] += 1 if work.kind == FORWARD else -1
        if work.kind != FORWARD and pipeline.defers_weights:
            held[pipeline.chunks + work.chunk] += 1 if work.kind == BACKWARD else -1
        states.add(tuple(held))
    return states
