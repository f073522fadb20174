"""List the layouts that fit a model on some GPUs, the quickest first.

Give the flags of your training script, with --world-size and --gpu-memory-gb. Its own layout flags
are passed over, and it needs no data, tokenizer or GPU.
"""

import atexit
import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from megatron_lite.arguments.flag import build, flag, flags_of
from megatron_lite.arguments.flags.parallel import ParallelConfig
from megatron_lite.arguments.megatron_flags import FOREIGN_FLAGS
from megatron_lite.arguments.parser import parse_in_full
from megatron_lite.arguments.sections import TRAINING_SECTIONS
from megatron_lite.messages import UserError, log
from megatron_lite.planning.hardware import Hardware
from megatron_lite.tools.command import command
from megatron_lite.training.settings import Settings, settings_from

MOST_GPUS = 2**20

# The flags that the search passes over, since they describe a layout or depend on one.
LAYOUT_FLAGS = {
    *(item.name for item in flags_of(ParallelConfig)),
    "rampup_batch_size",
    "use_torch_fsdp2",
    "torch_fsdp2_no_reshard_after_forward",
}


@dataclass(frozen=True, kw_only=True)
class PlanOutputConfig:
    """What the planner shows."""

    top: int = flag(8, "number of layouts to list", at_least=1)
    timeline: bool = flag(False, "search nothing, and draw the pipeline of the flags as they are")


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Turn off Python's cycle collector, which spends a quarter of a search on torch's objects."""
    gc.disable()
    atexit.register(gc.freeze)  # nor should it run as the process ends
    try:
        yield
    finally:
        gc.enable()


SECTIONS = [Hardware, PlanOutputConfig, *TRAINING_SECTIONS]


@command
@_without_garbage_collection()
def main(argv: Sequence[str]) -> None:
    """Search the layouts for a training script's flags, or with --timeline draw its pipeline."""
    given, turned_off = parse_in_full(argv, __doc__, SECTIONS, FOREIGN_FLAGS)
    hardware = build(Hardware, given)
    output = build(PlanOutputConfig, given)
    if "global_batch_size" not in given and "step_batch_size_schedule" not in given:
        raise UserError("give --global-batch-size, on which the pipeline's bubble depends")
    if "train_minutes" in given:
        raise UserError("--train-minutes times some steps, and a plan takes none; remove it")
    if "preset" in given and "micro_batch_size" not in given:
        raise UserError(
            "--preset fits the microbatch to each layout, and a plan's memory is for one size; "
            "give --micro-batch-size, here and to the run"
        )

    gpus = given.get("world_size", 0)
    if not output.timeline:
        if not 0 < gpus <= MOST_GPUS:
            raise UserError(f"give --world-size, the number of GPUs (at most {MOST_GPUS:,})")
        if not hardware.gpu_memory_gb:
            raise UserError("--gpu-memory-gb must be given, unless --timeline is")
        given = _on_one_rank(given)
    _print_plan(_dry_run_settings(given, turned_off), gpus, hardware, output)


def _on_one_rank(given: dict[str, Any]) -> dict[str, Any]:
    """Return the flags without any of a layout, which is where the search starts from."""
    kept = {name: value for name, value in given.items() if name not in LAYOUT_FLAGS}
    return kept | {"world_size": 1}


def _dry_run_settings(given: dict[str, Any], turned_off: frozenset[str]) -> Settings:
    """Read the flags as a dry run, with stand-ins for those that only training requires."""
    stand_ins = {"micro_batch_size": 1, "lr": 0.0, "dry_run": True}
    if "train_samples" not in given:
        stand_ins["train_iters"] = 0
    return settings_from(stand_ins | given, 1, turned_off=turned_off)


def _print_plan(
    settings: Settings, gpus: int, hardware: Hardware, output: PlanOutputConfig
) -> None:
    """Print the run's timeline, or its quickest layouts on `gpus` GPUs."""
    # These import torch, which --help and a wrong flag should not wait for.
    import torch

    from megatron_lite.planning.report import report_layouts, report_timeline
    from megatron_lite.training.logging.summary import describe_run, describe_teacher
    from megatron_lite.training.settings.workload import workload_of

    model_line, layout_line, *_ = describe_run(settings)
    work = workload_of(settings, torch.device("cuda"))
    for line in describe_teacher(settings):
        log.info("%s", line)
    if output.timeline:
        log.info("%s", layout_line)
        report_timeline(work)
    else:
        log.info("%s", model_line)
        report_layouts(work, gpus, hardware, output.top)
