"""The zero-bubble pipeline schedules ZB-H1 and ZB-V.

They split the backward pass into B, the input's gradient, which the stage before is waiting for,
and W, the weights' gradients, which can fill time in which 1F1B idles.

Qi et al., "Zero Bubble Pipeline Parallelism", https://arxiv.org/abs/2401.10241
"""

from collections import Counter, deque

from megatron_lite.parallel.pipeline.one_f_one_b import one_forward_one_backward
from megatron_lite.parallel.pipeline.passes import BACKWARD, WEIGHTS, Pass


def zero_bubble(stage: int, stages: int, chunks: int, microbatches: int) -> list[Pass]:
    """Return a stage's passes in ZB-H1 order: 1F1B, where stage n delays each W by n B passes."""
    order = []
    delayed: deque[Pass] = deque()
    for work in one_forward_one_backward(stage, stages, chunks, microbatches):
        order.append(work)
        if work.kind == BACKWARD and work.microbatch < microbatches:
            delayed.append(work._replace(kind=WEIGHTS))
            if len(delayed) > stage:
                order.append(delayed.popleft())
    return [*order, *delayed]


def zero_bubble_v(stage: int, stages: int, chunks: int, microbatches: int) -> list[Pass]:
    """Return a stage's passes in ZB-V order: down the stages in chunk 0, and back up in chunk 1.

    The pattern needs `2 * stages - 1` microbatches, so it plans at least as many.
    """
    planned = max(microbatches, 2 * stages - 1)
    remaining = stages - stage  # this stage, and those after it

    # Each word is a kind of pass and its chunk. Microbatches take each in their order.
    warmup = "F0 " * (2 * remaining - 1) + "F1 F0 " * stage + "F1 B1 W1 " * remaining
    steady = "F0 B0 W0 F1 B1 W1 " * (planned - stages)
    cooldown = "B0 B1 " * stage + "B0 W0 " * remaining + "W1 " * stage + "W0 " * stage

    order = []
    seen: Counter[str] = Counter()
    for word in (warmup + steady + cooldown).split():
        order.append(Pass(chunk=int(word[1]), microbatch=seen[word], kind=word[0]))
        seen[word] += 1
    return order
