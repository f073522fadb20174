"""List the layouts that fit a model on some GPUs, least overhead first.

Give the flags of your training script, with --world-size and --gpu-memory-gb. Its own layout flags
are passed over, and it needs no data, tokenizer or GPU.
"""

import atexit
import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from megatron_lite.cli.command import command
from megatron_lite.flags.flag import REQUIRED, build, flag, flags_of
from megatron_lite.flags.megatron_flags import FOREIGN_FLAGS
from megatron_lite.flags.parallel import ParallelConfig
from megatron_lite.flags.parser import parse
from megatron_lite.flags.sections import TRAINING_SECTIONS
from megatron_lite.messages import UserError, log
from megatron_lite.settings import settings_from

MOST_GPUS = 2**20


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """The cluster."""

    gpu_memory_gb: float = flag(REQUIRED, "memory of one GPU", above=0)
    gpus_per_node: int = flag(8, "tensor parallelism stays within these", at_least=1, at_most=1024)
    top: int = flag(8, "layouts to list", at_least=1)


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
    given = parse(argv, __doc__, [Cluster, *TRAINING_SECTIONS], FOREIGN_FLAGS)
    cluster, gpus = build(Cluster, given), given.get("world_size", 0)
    if not 0 < gpus <= MOST_GPUS:
        raise UserError(f"give --world-size, the number of GPUs (at most {MOST_GPUS:,})")
    if not given.keys() & {"global_batch_size", "step_batch_size_schedule"}:
        raise UserError("give --global-batch-size, on which the pipeline's bubble depends")
    passed_over = {item.name for item in flags_of(ParallelConfig)} | {"rampup_batch_size"}
    values = {"micro_batch_size": 1, "lr": 0.0} | (
        {} if "train_samples" in given else {"train_iters": 0}
    )
    values |= {name: value for name, value in given.items() if name not in passed_over}
    settings = settings_from(values | {"dry_run": True, "world_size": 1}, 1)

    import torch

    from megatron_lite.planning.search import search, table, timeline
    from megatron_lite.training.memory import workload_of
    from megatron_lite.training.summary import describe_run

    log.info("%s", describe_run(settings)[0])
    work = workload_of(settings, torch.device("cuda"))
    found = search(work, gpus, cluster.gpus_per_node, cluster.gpu_memory_gb * 1e9)
    best = found[0]
    log.info("\n%s\n\nflags of the first:\n  %s", table(found[: cluster.top]), best.flags)
    log.info("\n%s", timeline(best.work))
