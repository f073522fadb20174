"""The 1F1B pipeline schedule (one forward, one backward), plain and interleaved.

Narayanan et al., "Efficient Large-Scale Language Model Training on GPU Clusters Using Megatron-LM",
https://arxiv.org/abs/2104.04473
"""

from megatron_lite.parallel.pipeline.passes import BACKWARD, Pass


def one_forward_one_backward(stage: int, stages: int, chunks: int, microbatches: int) -> list[Pass]:
    """Return a stage's passes in 1F1B order: a warm-up, alternating passes, and a cool-down.

    With several chunks on each stage it is interleaved: `stages` microbatches go through one chunk,
    and then through the next. The last such round is planned in full, even past `microbatches`.
    """
    forwards = [
        Pass(chunk, microbatch)
        for first in range(0, microbatches, stages)
        for chunk in range(chunks)
        for microbatch in range(first, first + stages)
    ]
    backwards = [Pass(chunks - 1 - work.chunk, work.microbatch, BACKWARD) for work in forwards]

    later_stages = stages - stage - 1
    warmup = later_stages if chunks == 1 else 2 * later_stages + (chunks - 1) * stages
    warmup = min(warmup, len(forwards))
    steady = len(forwards) - warmup

    order = forwards[:warmup]
    for forward, backward in zip(forwards[warmup:], backwards[:steady], strict=True):
        order += [forward, backward]
    return order + backwards[steady:]
