"""Validation and test loss: the mean over the tokens of `--eval-iters` batches, or of all."""

import torch

from megatron_lite.data.datasets import Datasets
from megatron_lite.model.gpt import GPTModel
from megatron_lite.pipeline.executor import forward_only
from megatron_lite.settings import Settings
from megatron_lite.training.batches import Batches
from megatron_lite.training.progress import Progress
from megatron_lite.training.report import Reporter


class Evaluator:
    def __init__(
        self, settings: Settings, model: GPTModel, datasets: Datasets, reporter: Reporter
    ) -> None:
        self._config, self._model, self._reporter = settings.training, model, reporter
        self._count = self._config.eval_iters * self._config.global_batch_size
        self._whole = {name: len(each) for name, each in datasets.splits.items() if each.once}
        self._batches = {
            name: Batches(samples, settings.training, settings.tokenizer, model.groups)
            for name, samples in datasets.splits.items()
            if name != "train"
        }

    def is_due(self, iteration: int) -> bool:
        return iteration % self._config.eval_interval == 0

    def validate(self, progress: Progress, *, is_final: bool = False) -> None:
        """Each validation takes the next samples of each of its sets, unless it takes them all."""
        names = [name for name in self._batches if name != "test"]
        for name in names:
            loss = self._mean_loss(name, progress.consumed_valid_samples)
            self._reporter.evaluation(progress, name, loss, is_final)
        if names and not self._whole:
            progress.consumed_valid_samples += self._count

    def conclude(self, progress: Progress) -> None:
        self.validate(progress, is_final=True)
        if "test" in self._batches:
            self._reporter.evaluation(progress, "test", self._mean_loss("test", 0), is_final=True)

    def _mean_loss(self, name: str, first: int) -> float:
        self._reporter.flush()
        groups, size = self._model.groups, self._config.global_batch_size
        first, end = (0, self._whole[name]) if name in self._whole else (first, first + self._count)
        totals = torch.zeros(2, dtype=torch.float64, device=groups.device)
        for start in range(first, end, size):
            microbatches, count = self._batches[name].for_evaluation(start, size)
            totals += torch.stack([forward_only(self._model, microbatches), count])
        groups.world.all_reduce(totals).wait()
        loss, tokens = totals.tolist()
        tokens /= groups.world.size // groups.data_size  # each of those ranks counted them
        return loss / max(tokens, 1)
