"""What `tools/plan.py` prints: the quickest layouts of a run, or the timeline of its pipeline."""

from dataclasses import replace
from itertools import islice

from megatron_lite.messages import UserError, log
from megatron_lite.planning.display import layout_flags, table, timeline
from megatron_lite.planning.hardware import Hardware
from megatron_lite.planning.search import search
from megatron_lite.planning.timing import assumptions, bubble, gpu_hours
from megatron_lite.planning.workload import Workload

FP8 = "--fp8-format hybrid"
BF16_MOMENTS = "--use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16"
WORTH_OFFERING = 0.99  # of the best step time, which lower precision must beat


def report_timeline(work: Workload) -> None:
    """Print the timeline and the bubble of a workload's pipeline."""
    log.info("\n%s", timeline(work.pipeline))
    log.info("bubble: %.1f%% of the time spent computing", 100 * bubble(work))


def report_layouts(work: Workload, gpus: int, hardware: Hardware, count: int) -> None:
    """Print the `count` quickest layouts on these GPUs, and the first one's flags and timeline."""
    candidates = list(islice(search(work, gpus, hardware), count))
    best = candidates[0]
    log.info("\n%s\n\nflags of the first:\n  %s", table(candidates), layout_flags(best.work))
    if best.work.layout.pipeline > 1:
        log.info("\n%s", timeline(best.work.pipeline))
    purpose = gpu_hours(best.work, best.seconds).purpose
    log.info("\nassumed: %s. GPU-hours are for %s", assumptions(work, hardware), purpose)

    # These change the run's rounding, so they are offered and never chosen.
    offers = {FP8: _with_fp8(work), BF16_MOMENTS: _with_bf16_moments(work)}
    for flags, offer in offers.items():
        try:
            rival = next(search(offer, gpus, hardware))
        except UserError:  # no layout fits with these flags
            continue
        if rival.seconds < WORTH_OFFERING * best.seconds:
            log.info(
                "with %s, %.3g s a step:\n  %s", flags, rival.seconds, layout_flags(rival.work)
            )


def _with_fp8(work: Workload) -> Workload:
    fp8 = replace(work.model.fp8, fp8_format="hybrid", fp8_recipe="tensorwise")
    return replace(work, model=replace(work.model, fp8=fp8))


def _with_bf16_moments(work: Workload) -> Workload:
    optimizer = replace(
        work.optimizer,
        use_precision_aware_optimizer=True,
        exp_avg_dtype="bf16",
        exp_avg_sq_dtype="bf16",
    )
    return replace(work, optimizer=optimizer)
