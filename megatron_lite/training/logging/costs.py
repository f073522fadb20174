"""What --dry-run prints: a run's estimated compute, memory, traffic and time."""

from collections.abc import Mapping
from dataclasses import asdict

from megatron_lite.arguments.flags.run import TrainingConfig
from megatron_lite.messages import log, size
from megatron_lite.planning.compute import flops_per_token
from megatron_lite.planning.hardware import Hardware
from megatron_lite.planning.timing import assumptions, bubble, gpu_hours, step_seconds
from megatron_lite.planning.traffic import traffic
from megatron_lite.planning.workload import Workload
from megatron_lite.training.guards.memory import remedies

LARGEST_GPU_BYTES = 432e9


def describe_costs(work: Workload) -> list[str]:
    """The lines of a dry run on its estimated costs, and on what those assume."""
    on_gpu = not work.on_cpu
    fullest_stage, memory = work.fullest_stage()
    if on_gpu and memory.total > LARGEST_GPU_BYTES:
        log.warning(
            "a rank needs %s, and no GPU holds that. Try %s; tools/plan.py lists layouts that fit",
            size(memory.total),
            remedies(work),
        )

    rank = "a rank"
    if work.layout.pipeline > 1:
        rank += f" of stage {fullest_stage}, the fullest"
    lines = [
        _describe_compute(work),
        f"memory of {rank}: {size(memory.total)} = {_list_sizes(asdict(memory))}",
        f"pipeline bubble: {bubble(work):.1%} of the time spent computing",
        f"traffic of that rank in a step: {_list_sizes(traffic(work, fullest_stage))}",
    ]
    if on_gpu:
        seconds = step_seconds(work, Hardware())
        hours, purpose = gpu_hours(work, seconds)
        lines.append(
            f"time: about {seconds:.3g} s a step, and {hours:,.0f} GPU-hours for {purpose}, if "
            f"{assumptions(work, Hardware())}"
        )
    lines.append(_describe_assumptions(work.training, on_gpu))
    if work.recipe.runs_in_blocks:
        lines.append("a recipe's layers are tried on the layout only when a run starts")
    lines.append("the flags are valid")
    return lines


def _describe_compute(work: Workload) -> str:
    """The line on the FLOPs of one step, and of the run if its length is known."""
    training = work.training
    per_token = flops_per_token(work.architecture, training.seq_length, work.recipe)
    per_sample = training.seq_length * per_token
    line = f"compute: {per_sample * training.global_batch_size:.3e} FLOPs a step"
    if training.is_uncounted:
        return line
    _, samples = training.end()
    return f"{line}, {per_sample * samples:.3e} in all"


def _describe_assumptions(training: TrainingConfig, on_gpu: bool) -> str:
    """The line on what a dry run has not checked."""
    devices = "GPUs" if on_gpu else "CPUs"
    opened = "the data was only counted" if training.epoch_samples else "neither was opened"
    return (
        f"assumed: {devices}, the full batch size, and that the data "
        f"and any checkpoint's weights fit these flags; {opened}"
    )


def _list_sizes(bytes_by_kind: Mapping[str, float]) -> str:
    """List each kind that has any bytes, with its size."""
    sizes = [f"{kind} {size(count)}" for kind, count in bytes_by_kind.items() if count]
    return ", ".join(sizes) or "none"
