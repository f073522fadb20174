"""Validation and test loss: the mean over the tokens of `--eval-iters` batches, or of a split."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_lite.allocation import allocating
from megatron_lite.arguments.flags.run import TrainingConfig
from megatron_lite.data.datasets import Datasets
from megatron_lite.model.gpt import GPTModel
from megatron_lite.runtime.stopping import Stopper
from megatron_lite.step.executor import forward_only
from megatron_lite.step.runner import StepRunner
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.sizes import token_bytes
from megatron_lite.training.batches import Batches, EvaluationBatch
from megatron_lite.training.guards.health import Health
from megatron_lite.training.logging.report import Reporter
from megatron_lite.training.progress import Progress
from megatron_lite.training.tasks import TaskScorer

ACTIVATIONS = "an evaluation's activations"


class Evaluator:
    """Measures and reports the loss on the validation sets and the test set, and any tasks.

    A signal can cut an evaluation short. A method then returns the reason to stop, and else None.
    """

    def __init__(
        self,
        config: TrainingConfig,
        tokenizer: Tokenizer,
        runner: StepRunner,
        datasets: Datasets,
        reporter: Reporter,
        stopper: Stopper,
        tasks: TaskScorer | None,
    ) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._runner = runner
        self._groups = runner.model.groups
        self._reporter = reporter
        self._stopper = stopper
        self._tasks = tasks
        self._scored_iteration: int | None = None  # the last at which the tasks were scored
        self._samples_per_evaluation = config.eval_iters * config.eval_global_batch_size

        reader = ThreadPoolExecutor(1, "evaluation")
        self._batches: dict[str, Batches] = {}
        self._full_lengths: dict[str, int] = {}  # of the splits that are read in full each time
        for split, samples in datasets.splits.items():
            if samples.once:
                self._full_lengths[split] = len(samples)
            if split != "train":
                self._batches[split] = Batches(
                    samples, config, tokenizer, self._groups, reader, config.eval_micro_batch_size
                )
        self._validation_splits = [split for split in self._batches if split != "test"]

    def reserve_samples(self, progress: Progress) -> int | None:
        """Return the first sample of the validation that is due after this step, if one is.

        Its samples count as consumed at once, since the step is saved before it is validated.
        """
        if not self._config.is_validated(progress.iteration):
            return None
        first = progress.consumed_valid_samples
        if not self._validation_splits:
            return first if self._tasks else None
        if not self._full_lengths:
            progress.consumed_valid_samples += self._samples_per_evaluation
        return first

    def validate(self, progress: Progress, first: int, *, is_final: bool = False) -> str | None:
        """Evaluate each validation set, from its sample number `first`, and then the tasks."""
        for split in self._validation_splits:
            stop = self._evaluate(progress, split, first, is_final)
            if stop:
                return stop
        return self._score_tasks(progress, is_final)

    def validate_and_test(self, progress: Progress) -> str | None:
        """Run the evaluations that end a run: of each validation set, and then of the test set."""
        stop = self.validate(progress, progress.consumed_valid_samples, is_final=True)
        if stop or "test" not in self._batches:
            return stop
        return self._evaluate(progress, "test", 0, is_final=True)

    def _evaluate(self, progress: Progress, split: str, first: int, is_final: bool) -> str | None:
        """Measure and report the loss on one split, unless a signal arrives between its batches."""
        batch_size = self._config.eval_global_batch_size
        if split in self._full_lengths:
            starts = range(0, self._full_lengths[split], batch_size)
        else:
            starts = range(first, first + self._samples_per_evaluation, batch_size)

        bytes_per_token = self._bytes_per_token
        stop = None
        with allocating(ACTIVATIONS):
            self._runner.make_room()
            total = _LossTotal(self._runner.model, bytes_per_token)
            for start in starts:
                stop = self._stopper.check_signals(self._groups.host)
                if stop:
                    break
                total.add(self._batches[split].for_evaluation(start, batch_size))
            mean = total.mean()
        if not stop:
            self._reporter.evaluation(progress, split, mean.loss, mean.bits_per_byte, is_final)
        return stop

    def _score_tasks(self, progress: Progress, is_final: bool) -> str | None:
        """Score and report --eval-tasks, unless these very weights have been scored."""
        if not self._tasks or self._scored_iteration == progress.iteration:
            return None
        self._scored_iteration = progress.iteration
        scores = self._tasks.scores()
        if scores:
            self._reporter.task_scores(progress, scores, is_final)
        return self._stopper.check_signals(self._groups.host)

    @cached_property
    def _bytes_per_token(self) -> Tensor:
        """The length in UTF-8 of each token of the vocabulary."""
        return torch.from_numpy(token_bytes(self._tokenizer)).to(self._groups.device)


class LossProbe:
    """Tells whether the weights are sound, by their loss on a batch that was already trained on."""

    def __init__(
        self, config: TrainingConfig, runner: StepRunner, batches: Batches | None, health: Health
    ) -> None:
        self._config = config
        self._runner = runner
        self._batches = batches
        self._health = health

    def loss_on_last_batch(self) -> float:
        """The loss of the present weights on the last batch that was trained on."""
        assert self._health.last_batch is not None
        return self.loss_on_batch(self._health.last_batch)

    @allocating(ACTIVATIONS)
    def loss_on_batch(self, first: int) -> float:
        """The loss of the present weights on the training batch that begins at sample `first`."""
        assert self._batches is not None
        self._runner.make_room()
        total = _LossTotal(self._runner.model)
        total.add(self._batches.for_evaluation(first, self._config.batch_size_at(first)))
        return total.mean().loss


class _MeanLoss(NamedTuple):
    """An evaluation's loss, for each token and for each byte of text."""

    loss: float  # in nats
    bits_per_byte: float | None  # None if the tokens stand for no text


class _LossTotal:
    """A running sum, on the device, of the loss, the tokens and the bytes of some batches."""

    def __init__(self, model: GPTModel, bytes_per_token: Tensor | None = None) -> None:
        self._model = model
        self._bytes_per_token = bytes_per_token
        # The loss in nats, the tokens that count, and their bytes.
        self._totals = torch.zeros(3, dtype=torch.float64, device=model.groups.device)

    def add(self, batch: EvaluationBatch) -> None:
        """Run the forward pass of a batch, and add it to the totals."""
        nats = forward_only(self._model, batch.microbatches)
        self._totals[:2] += torch.stack([nats, batch.num_tokens])
        if self._bytes_per_token is not None:
            self._totals[2] += sum(
                (self._bytes_per_token[microbatch.labels] * microbatch.token_weights).sum()
                for microbatch in batch.microbatches
            )

    def mean(self) -> _MeanLoss:
        """Sum the totals over all ranks, and return the mean. Every rank calls this, once."""
        groups = self._model.groups
        groups.world.all_reduce(self._totals).wait()
        # Every rank that shares a sample has counted its tokens and bytes.
        self._totals[1:] /= groups.world.size // groups.data_size
        nats, num_tokens, num_bytes = self._totals.tolist()
        bits_per_byte = None
        if num_bytes:
            bits_per_byte = nats / math.log(2) / num_bytes
        return _MeanLoss(nats / max(num_tokens, 1), bits_per_byte)
