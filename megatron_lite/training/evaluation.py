"""Validation and test loss: the mean over the tokens of `--eval-iters` batches, or of all."""

import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import takewhile

import torch
from torch import Tensor

from megatron_lite.allocation import allocating
from megatron_lite.data.datasets import Datasets
from megatron_lite.step.executor import forward_only
from megatron_lite.step.runner import StepRunner
from megatron_lite.tokenizer.sizes import token_bytes
from megatron_lite.training.batches import Batches
from megatron_lite.training.logging.report import Reporter
from megatron_lite.training.progress import Progress
from megatron_lite.training.settings import Settings


class Evaluator:
    def __init__(
        self,
        settings: Settings,
        runner: StepRunner,
        datasets: Datasets,
        reporter: Reporter,
        stop_signal: Callable[[], str | None],
    ) -> None:
        self._config = settings.training
        self._runner = runner
        self._groups = groups = runner.model.groups
        self._reporter = reporter
        self._tokenizer = settings.tokenizer
        self._stop_signal, reader = stop_signal, ThreadPoolExecutor(1, "evaluation")
        self._count = self._config.eval_iters * self._config.eval_global_batch_size
        at_once = self._config.eval_micro_batch_size
        self._whole = {name: len(each) for name, each in datasets.splits.items() if each.once}
        self._batches = {
            name: Batches(samples, self._config, settings.tokenizer, groups, reader, at_once)
            for name, samples in datasets.splits.items()
            if name != "train"
        }
        self._validation_sets = [name for name in self._batches if name != "test"]

    def reserve(self, progress: Progress) -> int | None:
        """The first sample of the validation that is due, if any. Its samples count as consumed
        at once, since the step is saved before it is validated."""
        if not self._config.is_validated(progress.iteration) or not self._validation_sets:
            return None
        first = progress.consumed_valid_samples
        progress.consumed_valid_samples += 0 if self._whole else self._count
        return first

    def validate(self, progress: Progress, first: int, *, is_final: bool = False) -> str | None:
        """Returns the reason to stop, if a signal cut it short."""
        stops = (self._evaluate(progress, name, first, is_final) for name in self._validation_sets)
        return next(filter(None, stops), None)

    def conclude(self, progress: Progress) -> str | None:
        stop = self.validate(progress, progress.consumed_valid_samples, is_final=True)
        if stop or "test" not in self._batches:
            return stop
        return self._evaluate(progress, "test", 0, True)

    def _evaluate(self, progress: Progress, name: str, first: int, is_final: bool) -> str | None:
        stop: str | None = None

        def goes_on(_: int) -> bool:
            nonlocal stop
            return not (stop := self._stop_signal())

        self._reporter.flush()
        size = self._config.eval_global_batch_size
        first, end = (0, self._whole[name]) if name in self._whole else (first, first + self._count)
        starts = takewhile(goes_on, range(first, end, size))
        loss, bits = mean_loss(self._runner, self._batches[name], starts, size, self._token_bytes)
        if not stop:
            self._reporter.evaluation(progress, name, loss, bits, is_final)
        return stop

    @cached_property
    def _token_bytes(self) -> Tensor:
        return torch.from_numpy(token_bytes(self._tokenizer)).to(self._groups.device)


@allocating("an evaluation's activations")
def mean_loss(
    runner: StepRunner,
    batches: Batches,
    starts: Iterable[int],
    size: int,
    sizes: Tensor | None = None,
) -> tuple[float, float | None]:
    """In nats a token; and in bits a byte, if the tokens' `sizes` add up to any text."""
    runner.make_room()
    model = runner.model
    groups = model.groups
    totals = torch.zeros(3, dtype=torch.float64, device=groups.device)
    for start in starts:
        microbatches, count = batches.for_evaluation(start, size)
        totals[:2] += torch.stack([forward_only(model, microbatches), count])
        if sizes is not None:
            totals[2] += sum((sizes[m.labels] * m.token_weights).sum() for m in microbatches)
    groups.world.all_reduce(totals).wait()
    totals[1:] /= groups.world.size // groups.data_size  # all ranks that share a sample counted it
    nats, tokens, text = totals.tolist()
    return nats / max(tokens, 1), nats / math.log(2) / text if text else None


def loss_on_last_batch(
    runner: StepRunner,
    batches: Batches | None,
    settings: Settings,
    at: Progress,
    first: int | None = None,
) -> float:
    """The loss of the present weights on the last batch that was trained on.

    `first`, the number of a batch's first sample, names an earlier batch in its place.
    """
    if first is None:
        first = at.health.last_batch
    assert batches and first is not None
    return mean_loss(runner, batches, [first], settings.training.batch_size_at(first))[0]
