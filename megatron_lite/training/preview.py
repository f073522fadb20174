"""--dry-run and --build-indexes-only: what can be done ahead of a run, in one process."""

from megatron_lite.messages import log
from megatron_lite.training.data import RunData
from megatron_lite.training.progress import Progress
from megatron_lite.training.settings import Settings


def preview(settings: Settings) -> None:
    """Print a run's estimated costs, or build its datasets' indexes, without training."""
    if settings.preview.dry_run:
        log.info("%s", "\n".join(_dry_run(settings)))
    else:
        log.info("%s", "\n".join(_build_indexes(settings)))


def _dry_run(settings: Settings) -> list[str]:
    """The lines on the run, and on what it would cost."""
    # These need torch, which building the indexes does without.
    import torch

    from megatron_lite.training.compilation import with_compilation
    from megatron_lite.training.logging.costs import describe_costs
    from megatron_lite.training.logging.summary import describe_run
    from megatron_lite.training.settings.workload import workload_of

    device = torch.device("cpu" if settings.parallel.device == "cpu" else "cuda")
    costs = describe_costs(workload_of(with_compilation(settings, device), device))
    return [*describe_run(settings), *costs]


def _build_indexes(settings: Settings) -> list[str]:
    """Build and cache the sample order of the next start. Returns the lines to print."""
    training = settings.training
    progress = Progress.new(training, settings.schedule, settings.precision)
    purpose = "a new run"
    resumed = settings.start.resumed
    if resumed:
        progress.resume_position(resumed.manifest, training, settings.architecture.vocabulary)
        purpose = f"the start at iteration {resumed.iteration} from {resumed.folder}"
    data = RunData(settings.data, training, settings.tokenizer, settings.recipe)
    datasets = data.open(progress, resumed)
    return [*datasets.summary(), f"the indexes are ready for {purpose}"]
