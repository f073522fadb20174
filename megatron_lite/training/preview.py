"""What can be done ahead of a run, in one process."""

from dataclasses import asdict

from megatron_lite.messages import log, size
from megatron_lite.planning.hardware import Hardware
from megatron_lite.training.data import open_data
from megatron_lite.training.progress import Progress
from megatron_lite.training.settings import Settings
from megatron_lite.training.start.choice import find_start

LARGEST_GPU_BYTES = 432e9


def preview(settings: Settings) -> None:
    lines = _costs(settings) if settings.preview.dry_run else _build_indexes(settings)
    log.info("%s", "\n".join(lines))


def _build_indexes(settings: Settings) -> list[str]:
    """Those of the next start. Of a checkpoint, only the manifest is read."""
    training, resumed = settings.training, None
    start = find_start(settings.checkpoint, not training.skip_train, training.iterations_to_skip)
    if start and not start.weights_only:
        resumed = next(start.folder.readable(start.candidates), None)
    if resumed:
        progress = Progress.resumed(settings, resumed.manifest, afresh=True)
        purpose = f"the start at iteration {resumed.iteration} from {resumed.folder}"
    else:
        progress, purpose = Progress.new(settings), "a new run"
    datasets = open_data(settings, progress, resumed)
    return [*datasets.summary(), f"the indexes are ready for {purpose}"]


def _costs(settings: Settings) -> list[str]:
    import torch  # which building the indexes does without

    from megatron_lite.planning.compute import flops_per_token
    from megatron_lite.planning.timing import assumptions, bubble, gpu_hours, step_seconds
    from megatron_lite.planning.traffic import traffic
    from megatron_lite.training.guards.memory import remedies, workload_of
    from megatron_lite.training.logging.summary import describe_run

    device, training = "cpu" if settings.parallel.device == "cpu" else "cuda", settings.training
    work = workload_of(settings, torch.device(device))
    per_sample = training.seq_length * flops_per_token(
        settings.architecture, training.seq_length, settings.recipe
    )
    fullest, memory = work.fullest_stage()
    kinds = ", ".join(f"{kind} {size(count)}" for kind, count in asdict(memory).items() if count)
    sent = [f"{kind} {size(count)}" for kind, count in traffic(work, fullest).items() if count]
    stage = f" of stage {fullest}, the fullest" if settings.layout.pipeline > 1 else ""
    if device == "cuda" and memory.total > LARGEST_GPU_BYTES:
        log.warning(
            "a rank needs %s, and no GPU holds that. Try %s; tools/plan.py lists layouts that fit",
            size(memory.total), remedies(settings),
        )  # fmt: skip
    seconds = step_seconds(work, Hardware())
    hours, purpose = gpu_hours(work, seconds)
    timing = f"time: about {seconds:.3g} s a step, and {hours:,.0f} GPU-hours for {purpose}, if "
    compute = f"compute: {per_sample * training.global_batch_size:.3e} FLOPs a step"
    if not training.is_uncounted:
        compute += f", {per_sample * training.end()[1]:.3e} in all"
    opened = "the data was only counted" if training.epoch_samples else "neither was opened"
    return [
        *describe_run(settings),
        compute,
        f"memory of a rank{stage}: {size(memory.total)} = {kinds}",
        f"pipeline bubble: {bubble(work):.1%} of the time spent computing",
        f"traffic of that rank in a step: {', '.join(sent) or 'none'}",
        *[timing + assumptions(work, Hardware())] * (device == "cuda"),
        f"assumed: {'CPUs' if device == 'cpu' else 'GPUs'}, the full batch size, and that the data "
        f"and any checkpoint's weights fit these flags; {opened}",
        *["a recipe's layers are tried on the layout only when a run starts"]
        * settings.recipe.runs_in_blocks,
        "the flags are valid",
    ]
