"""Refusing a run that cannot fit in memory, and saying what would help one that ran out."""

import contextlib
from collections.abc import Iterator

import torch

from megatron_lite.launch.job import Job
from megatron_lite.messages import UserError, size
from megatron_lite.parallel.groups import Groups
from megatron_lite.planning.memory import Workload, available_bytes
from megatron_lite.settings import Settings


def workload_of(settings: Settings, device: torch.device) -> Workload:
    s = settings
    return Workload(
        s.architecture, s.model, s.parallel, s.training, s.precision, s.layout, device, s.recipe
    )


@contextlib.contextmanager
def advising_on_memory(settings: Settings, groups: Groups) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        is_lack = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not is_lack and "can't allocate memory" not in str(error):
            raise
        advice = _advice(settings, groups.device, groups.pipeline.index)
        raise UserError(f"rank {groups.host.index} ran out of memory. {advice}") from error


def require_memory(settings: Settings, groups: Groups, job: Job) -> None:
    """Refuse, before anything is allocated, a run that cannot fit."""
    memory = workload_of(settings, groups.device).memory(groups.pipeline.index)
    available = available_bytes(groups.device, job.local_size)
    groups.host.share(None)  # no rank allocates while another still measures
    # The activations are only an estimate, which must not refuse a run that would fit.
    if memory.total - memory.activations // 2 > available:
        raise UserError(
            f"only {size(available)} of memory is there for a rank. "
            + _advice(settings, groups.device, groups.pipeline.index)
        )


def _advice(settings: Settings, device: torch.device, stage: int) -> str:
    memory, layout = workload_of(settings, device).memory(stage), settings.layout
    remedies = {
        "--use-distributed-optimizer": layout.data * layout.context > 1
        and not settings.parallel.use_distributed_optimizer,
        "--sequence-parallel": layout.tensor > 1 and not settings.parallel.sequence_parallel,
        "--recompute-granularity full": settings.model.recompute_granularity != "full",
        "a smaller --micro-batch-size": settings.training.micro_batch_size > 1,
        "more devices with --tensor-model-parallel-size or --pipeline-model-parallel-size": True,
    }
    return (
        f"This run needs about {size(memory.total)}: "
        f"{size(memory.weights + memory.gradients + memory.optimizer)} for weights, gradients and "
        f"the optimizer, and {size(memory.activations + memory.workspace)} for activations. Try "
        f"{', '.join(filter(remedies.get, remedies))}, or a smaller model: `make demo` trains one "
        "that fits any laptop"
    )
