"""List the layouts that fit a model on some GPUs, the quickest first.

Give the flags of your training script, with --world-size and --gpu-memory-gb. Its own layout flags
are passed over, and it needs no data, tokenizer or GPU.
"""

import atexit
import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice

from megatron_lite.arguments.flag import build, flag, flags_of
from megatron_lite.arguments.flags.parallel import ParallelConfig
from megatron_lite.arguments.megatron_flags import FOREIGN_FLAGS
from megatron_lite.arguments.parser import parse
from megatron_lite.arguments.sections import TRAINING_SECTIONS
from megatron_lite.messages import UserError, log
from megatron_lite.planning.hardware import Hardware
from megatron_lite.tools.command import command
from megatron_lite.training.settings import Settings, settings_from

MOST_GPUS = 2**20
BF16_MOMENTS = "--use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16"


@dataclass(frozen=True, kw_only=True)
class PlanOutputConfig:
    """What to show."""

    top: int = flag(8, "layouts to list", at_least=1)
    timeline: bool = flag(False, "search nothing, and draw the pipeline of the flags as they are")


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Python would spend a quarter of the time looking for garbage among torch's objects."""
    gc.disable()
    atexit.register(gc.freeze)
    try:
        yield
    finally:
        gc.enable()


@command
@_without_collecting()
def main(argv: Sequence[str]) -> None:
    given = parse(argv, __doc__, [Hardware, PlanOutputConfig, *TRAINING_SECTIONS], FOREIGN_FLAGS)
    hardware, output = build(Hardware, given), build(PlanOutputConfig, given)
    if not given.keys() & {"global_batch_size", "step_batch_size_schedule"}:
        raise UserError("give --global-batch-size, on which the pipeline's bubble depends")
    values = {"micro_batch_size": 1, "lr": 0.0, "dry_run": True}
    values |= {} if "train_samples" in given else {"train_iters": 0}
    if output.timeline:
        return _plan(settings_from(values | given, 1), hardware, output)
    if not 0 < (gpus := given.get("world_size", 0)) <= MOST_GPUS:
        raise UserError(f"give --world-size, the number of GPUs (at most {MOST_GPUS:,})")
    if not hardware.gpu_memory_gb:
        raise UserError("--gpu-memory-gb must be given, unless --timeline is")
    passed_over = {item.name for item in flags_of(ParallelConfig)}
    passed_over |= {"rampup_batch_size", "use_torch_fsdp2", "torch_fsdp2_no_reshard_after_forward"}
    values |= {name: value for name, value in given.items() if name not in passed_over}
    _plan(settings_from(values | {"world_size": 1}, 1), hardware, output, gpus)


def _plan(settings: Settings, hardware: Hardware, output: PlanOutputConfig, gpus: int = 0) -> None:
    import torch  # which --help and a wrong flag should not wait for

    from megatron_lite.planning.search import search, table
    from megatron_lite.planning.timing import assumptions, bubble, gpu_hours, timeline
    from megatron_lite.training.guards.memory import workload_of
    from megatron_lite.training.logging.summary import describe_run

    model, layout, *_ = describe_run(settings)
    work = workload_of(settings, torch.device("cuda"))
    if output.timeline:
        log.info("%s\n\n%s", layout, timeline(work.pipeline))
        log.info("bubble: %.1f%% of the time spent computing", 100 * bubble(work))
        return
    log.info("%s", model)
    found = list(islice(search(work, gpus, hardware), output.top))
    best = found[0]
    log.info("\n%s\n\nflags of the first:\n  %s", table(found), best.flags)
    purpose = gpu_hours(best.work, best.seconds)[1]
    log.info("\nassumed: %s. GPU-hours are for %s", assumptions(work, hardware), purpose)
    # These two change the run's rounding, so they are offered and not chosen.
    moments = replace(work.optimizer, use_precision_aware_optimizer=True)
    moments = replace(moments, exp_avg_dtype="bf16", exp_avg_sq_dtype="bf16")
    fp8 = replace(work.model.fp8, fp8_format="hybrid", fp8_recipe="tensorwise")
    offers = {
        "--fp8-format hybrid": replace(work, model=replace(work.model, fp8=fp8)),
        BF16_MOMENTS: replace(work, optimizer=moments),
    }
    for flags, other in offers.items():
        with suppress(UserError):
            if (rival := next(search(other, gpus, hardware))).seconds < 0.99 * best.seconds:
                log.info("with %s, %.3g s a step:\n  %s", flags, rival.seconds, rival.flags)
    log.info("\n%s", timeline(best.work.pipeline))
