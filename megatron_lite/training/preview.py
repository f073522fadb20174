"""What can be done ahead of a run, in one process."""

from megatron_lite.messages import log
from megatron_lite.training.data import open_data
from megatron_lite.training.progress import Progress
from megatron_lite.training.settings import Settings


def preview(settings: Settings) -> None:
    if settings.preview.build_indexes_only:
        log.info("%s", "\n".join(open_data(settings, Progress.new(settings), None).summary()))
