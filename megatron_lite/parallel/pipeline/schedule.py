"""Turns a pipeline schedule into each stage's list of actions: its passes and its messages.

A schedule (1F1B in `one_f_one_b.py`, ZB-H1 and ZB-V in `zero_bubble.py`) chooses only the order of
each stage's passes. The traffic follows from it: lay all passes on one timeline, and let sender and
receiver both post a message at the moment its pass ends. Every rank then posts in the order of that
one clock, so nothing needs a tag and nothing can deadlock.
"""

from collections import defaultdict, deque
from dataclasses import dataclass
from functools import lru_cache
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from megatron_lite.config.parallel import ONE_F_ONE_B, ZERO_BUBBLE, ZERO_BUBBLE_V
from megatron_lite.parallel.pipeline.one_f_one_b import one_forward_one_backward
from megatron_lite.parallel.pipeline.passes import BACKWARD, FORWARD, WEIGHTS, Pass
from megatron_lite.parallel.pipeline.stages import stages_by_depth
from megatron_lite.parallel.pipeline.zero_bubble import zero_bubble, zero_bubble_v

SCHEDULES = {
    ONE_F_ONE_B: one_forward_one_backward,
    ZERO_BUBBLE: zero_bubble,
    ZERO_BUBBLE_V: zero_bubble_v,
}

StageAndPass = tuple[int, Pass]


@dataclass(frozen=True)
class Exchange:
    """Point-to-point messages that a stage posts together.

    Each is the peer's stage, and the pass on this stage that made the tensor or will use it.
    """

    sends: tuple[StageAndPass, ...]
    receives: tuple[StageAndPass, ...]


Action = Pass | Exchange


class Pipeline(NamedTuple):
    """The pipelined work of one global batch: its sizes, and the schedule that orders it."""

    stages: int
    chunks: int  # on each stage
    microbatches: int
    schedule: str = ONE_F_ONE_B
    training: bool = True  # or else it has only forward passes

    @property
    def defers_weights(self) -> bool:
        """Whether the weights' gradients have passes of their own, as in zero-bubble schedules."""
        return self.training and self.schedule != ONE_F_ONE_B

    def duration(self, work: Pass) -> int:
        """Return the modelled time of a pass, in units of a forward pass."""
        if work.kind == BACKWARD and not self.defers_weights:
            return 2
        return 1

    def order(self, stage: int) -> list[Pass]:
        """Return a stage's passes in the order in which it runs them."""
        passes = SCHEDULES[self.schedule](stage, self.stages, self.chunks, self.microbatches)
        # A schedule may plan more microbatches than there are.
        passes = [work for work in passes if work.microbatch < self.microbatches]
        if not self.training:
            passes = [work for work in passes if work.kind == FORWARD]
        return passes

    def consumer(self, stage: int, work: Pass) -> StageAndPass | None:
        """Return the stage and the pass that take the result of `work` on `stage`, if any do."""
        if work.kind == WEIGHTS:
            return None
        holders = stages_by_depth(self.stages, self.chunks, self.schedule)
        depth = holders.index(stage, work.chunk * self.stages)
        next_depth = depth + 1 if work.kind == FORWARD else depth - 1
        if not 0 <= next_depth < len(holders):
            return None
        return holders[next_depth], Pass(next_depth // self.stages, work.microbatch, work.kind)


@lru_cache(maxsize=4)
def pass_times(pipeline: Pipeline) -> dict[StageAndPass, int]:
    """Return the time at which each pass ends, if each starts as soon as its input exists."""
    queues = [deque(pipeline.order(stage)) for stage in range(pipeline.stages)]
    producers = {
        pipeline.consumer(stage, work): (stage, work)
        for stage, queue in enumerate(queues)
        for work in queue
    }
    end_times: dict[StageAndPass, int] = {}
    clocks = [0] * pipeline.stages
    while any(queues):
        placed = len(end_times)
        for stage, queue in enumerate(queues):
            while queue:
                work = queue[0]
                producer = producers.get((stage, work))
                input_time = end_times.get(producer) if producer else 0
                if input_time is None:  # the producer is not on the timeline yet
                    break
                clocks[stage] = max(clocks[stage], input_time) + pipeline.duration(work)
                end_times[stage, work] = clocks[stage]
                queue.popleft()
        assert len(end_times) > placed, "the stages' orders wait for each other"
    return end_times


@lru_cache(maxsize=4)
def actions_of(pipeline: Pipeline) -> list[list[Action]]:
    """Return each stage's passes, with its exchanges of messages placed between them."""
    # These three are keyed by a stage and a time.
    passes: dict[tuple[int, int], Pass] = {}
    sends: dict[tuple[int, int], list[StageAndPass]] = defaultdict(list)
    receives: dict[tuple[int, int], list[StageAndPass]] = defaultdict(list)
    for (stage, work), time in pass_times(pipeline).items():
        passes[stage, time] = work
        consumer = pipeline.consumer(stage, work)
        if consumer is None:
            continue
        peer, consuming_pass = consumer
        if peer != stage:  # at the bottom of ZB-V's V, a stage feeds itself
            sends[stage, time].append((peer, work))
            receives[peer, time].append((stage, consuming_pass))

    actions: list[list[Action]] = [[] for _ in range(pipeline.stages)]
    for key in sorted(passes.keys() | receives.keys()):
        stage, _ = key
        if key in passes:
            actions[stage].append(passes[key])
        if key in sends or key in receives:
            actions[stage].append(Exchange(tuple(sends[key]), tuple(receives[key])))
    return actions


@lru_cache(maxsize=1024)
def in_flight(pipeline: Pipeline, stage: int) -> np.ndarray:
    """Return the numbers of microbatches that a stage holds wherever its memory may peak.

    Each row has, for every chunk, those that await their backward pass, and then, for every
    chunk, those that await their W pass.
    """
    awaiting_backward = [0] * pipeline.chunks
    awaiting_weights = [0] * pipeline.chunks
    states = set()
    order = pipeline.order(stage)
    for work, following in zip_longest(order, order[1:]):
        if work.kind == FORWARD:
            awaiting_backward[work.chunk] += 1
        elif work.kind == BACKWARD:
            awaiting_backward[work.chunk] -= 1
            if pipeline.defers_weights:
                awaiting_weights[work.chunk] += 1
        else:
            awaiting_weights[work.chunk] -= 1
        may_have_risen = work.kind == FORWARD or (work.kind == BACKWARD and pipeline.defers_weights)
        rises_next = following is not None and following.kind == FORWARD
        if may_have_risen and not rises_next:
            states.add((*awaiting_backward, *awaiting_weights))
    return np.array(list(states))
