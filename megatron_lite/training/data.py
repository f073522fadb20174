"""Opening the data for the samples that this run will ask of it. No torch here."""

from megatron_lite.checkpoint.manifest import Checkpoint
from megatron_lite.data.datasets import Datasets, open_datasets
from megatron_lite.training.progress import Progress
from megatron_lite.training.settings import Settings


def open_data(settings: Settings, progress: Progress, resumed: Checkpoint | None) -> Datasets:
    config = settings.training
    last, consumed = config.end(progress.iteration, progress.consumed_samples)
    evaluation, interval = config.eval_iters * config.global_batch_size, config.eval_interval
    evaluations_left = last // interval - progress.iteration // interval + 1
    samples = {
        "train": max(config.planned_samples, consumed),
        "valid": evaluation and progress.consumed_valid_samples + evaluations_left * evaluation,
        "test": evaluation,
    }
    if config.skip_train:
        samples = {"train": 0, "valid": evaluation, "test": evaluation}
    return open_datasets(
        settings.data,
        settings.tokenizer,
        seq_length=config.seq_length,
        seed=config.seed,
        samples=samples,
        saved=resumed.manifest.data if resumed and not config.skip_train else None,
    )
