"""Refusing a run that cannot fit in memory, and saying what would help one that ran out."""

import contextlib
import re
from collections.abc import Callable, Iterator

import torch

from megatron_lite.allocation import host_memory, is_out_of_memory, purpose_of_allocation
from megatron_lite.config.parallel import ONE_F_ONE_B
from megatron_lite.messages import UserError, size
from megatron_lite.parallel.groups import Groups
from megatron_lite.planning.workload import Workload
from megatron_lite.runtime.job import Job


@contextlib.contextmanager
def advising_on_memory(make_workload: Callable[[], Workload], groups: Groups) -> Iterator[None]:
    """Turn an out-of-memory (OOM) error in this context into a message with flags that help.

    The workload is made only after such an error, since making one builds a recipe's layers.
    """
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        purpose = purpose_of_allocation(error) or "the run's start"
        cause = f"rank {groups.host.index} ran out of memory for {purpose}"
        request = re.search(r"allocate ([\d.]+ \w+)", str(error))
        if request:
            cause += f", asking for {request[1]} more"
        raise _refusal(cause, make_workload(), groups) from error


def require_memory(workload: Workload, groups: Groups, job: Job) -> None:
    """Refuse, before anything is allocated, a run that cannot fit."""
    if groups.device.type == "cuda":
        available = torch.cuda.get_device_properties(groups.device).total_memory
    else:
        available = host_memory(job.local_size)
    groups.host.all_gather_object(None)  # no rank allocates while another still measures
    if workload.memory_bound() < available:
        return  # the estimate traces a block, which would be most of a small run's start
    memory = workload.memory(groups.pipeline.index)
    # The activations are only an estimate, which must not refuse a run that would fit.
    if memory.total - memory.activations // 2 > available:
        raise _refusal(f"only {size(available)} of memory is there for a rank", workload, groups)


def _refusal(cause: str, workload: Workload, groups: Groups) -> UserError:
    """The error for a lack of memory: its `cause`, the estimated need, and the remedies."""
    memory = workload.memory(groups.pipeline.index)
    return UserError(
        f"{cause}. This run needs about {size(memory.total)}: "
        f"{size(memory.weights + memory.gradients + memory.optimizer)} for weights, gradients and "
        f"the optimizer, and {size(memory.activations + memory.workspace)} for activations. Try "
        f"{remedies(workload)}, or a smaller model: `make demo` trains one that fits any laptop"
    )


def remedies(workload: Workload) -> str:
    """List the flags that would lower this run's memory on each rank, for a message."""
    layout = workload.layout
    parallel = workload.parallel
    has_replicas = layout.data * layout.context > 1
    _, expert_replicas = layout.span("expert_replicas")
    would_help = {
        "--use-distributed-optimizer": has_replicas and not parallel.zero_stage,
        "--use-megatron-fsdp": has_replicas and not parallel.use_megatron_fsdp,
        "a larger --expert-model-parallel-size": expert_replicas > 1,
        "--moe-expert-capacity-factor, if a few experts get most tokens": layout.expert > 1,
        "--sequence-parallel": layout.tensor > 1 and not parallel.sequence_parallel,
        "--pipeline-schedule 1f1b": parallel.schedule != ONE_F_ONE_B,
        "--recompute-granularity full": workload.model.recompute_granularity != "full",
        "a smaller --micro-batch-size": workload.training.micro_batch_size > 1,
        "more devices with --tensor-model-parallel-size or --pipeline-model-parallel-size": True,
    }
    return ", ".join(remedy for remedy, helps in would_help.items() if helps)
