"""--dry-run and --build-indexes-only: what can be done ahead of a run, in one process."""

from megatron_lite.messages import log
from megatron_lite.training.data import open_data
from megatron_lite.training.progress import Progress
from megatron_lite.training.settings import Settings


def preview(settings: Settings) -> None:
    """Print a run's estimated costs, or build its datasets' indexes, without training."""
    if settings.preview.dry_run:
        # This needs torch, which building the indexes does without.
        from megatron_lite.training.logging.costs import describe_costs

        lines = describe_costs(settings)
    else:
        lines = _build_indexes(settings)
    log.info("%s", "\n".join(lines))


def _build_indexes(settings: Settings) -> list[str]:
    """Build and cache the sample order of the next start. Returns the lines to print."""
    resumed = settings.start.resumed
    if resumed:
        progress = Progress.resumed(settings, resumed.manifest, afresh=True)
        purpose = f"the start at iteration {resumed.iteration} from {resumed.folder}"
    else:
        progress = Progress.new(settings)
        purpose = "a new run"
    datasets = open_data(settings, progress, resumed)
    return [*datasets.summary(), f"the indexes are ready for {purpose}"]
