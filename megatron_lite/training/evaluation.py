"""Validation and test loss: the mean over the tokens of `--eval-iters` global batches."""

import torch

from megatron_lite.data.datasets import Datasets
from megatron_lite.model.gpt import GPTModel
from megatron_lite.pipeline.executor import forward_only
from megatron_lite.training.batches import Batches
from megatron_lite.training.progress import Progress
from megatron_lite.training.report import Reporter
from megatron_lite.training.settings import Settings


class Evaluator:
    def __init__(
        self, settings: Settings, model: GPTModel, datasets: Datasets, reporter: Reporter
    ) -> None:
        self._config, self._model, self._reporter = settings.training, model, reporter
        self._valid, self._test = (
            samples and Batches(samples, settings.training, settings.tokenizer, model.groups)
            for samples in (datasets.valid, datasets.test)
        )

    def is_due(self, iteration: int) -> bool:
        return bool(self._valid) and iteration % self._config.eval_interval == 0

    def validate(self, progress: Progress, *, is_final: bool = False) -> None:
        """Each validation takes the next samples of its split."""
        if self._valid:
            loss = self._mean_loss(self._valid, progress.consumed_valid_samples)
            progress.consumed_valid_samples += (
                self._config.eval_iters * self._config.global_batch_size
            )
            self._reporter.evaluation(progress, loss, "validation" if is_final else None)

    def conclude(self, progress: Progress) -> None:
        self.validate(progress, is_final=True)
        if self._test:
            self._reporter.evaluation(progress, self._mean_loss(self._test, 0), "test")

    def _mean_loss(self, batches: Batches, first: int) -> float:
        self._reporter.flush()
        groups, size = self._model.groups, self._config.global_batch_size
        totals = torch.zeros(2, dtype=torch.float64, device=groups.device)
        for start in range(first, first + self._config.eval_iters * size, size):
            microbatches, count = batches.for_evaluation(start, size)
            totals += torch.stack([forward_only(self._model, microbatches), count])
        groups.world.all_reduce(totals[:1]).wait()
        loss, count = totals.tolist()
        return loss / max(count, 1)
