"""A run's batches and length."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from megatron_lite import limits
from megatron_lite.arguments.flag import LENGTH, RANKS, REQUIRED, at_most_one, derive, flag, spell
from megatron_lite.messages import UserError, require_divisible

LENGTHS = ("train_iters", "train_samples", "train_epochs")


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """Batches and the length of the run."""

    seq_length: int = flag(REQUIRED, "tokens in a sample", **LENGTH)
    micro_batch_size: int = flag(REQUIRED, "samples in one forward pass of a rank", **LENGTH)
    global_batch_size: int = flag(
        0,
        "samples in a step; by default a resumed run's, or a microbatch for each data rank",
        **LENGTH,
    )
    rampup_batch_size: tuple[int, int, int] | None = flag(
        None,
        "grow the global batch: its start, its increment, and the samples it takes",
        at_least=1,
        at_most=limits.SAMPLES,
    )
    step_batch_size_schedule: tuple[str, ...] = flag(
        (), "TOKENS:BATCH ..., as in 0:768 250B:1536: the global batch from those tokens on"
    )
    train_iters: int | None = flag(None, "steps in the whole run", at_most=limits.STEPS)
    train_samples: int | None = flag(
        None, "samples in the whole run; with --sft, conversations", at_most=limits.SAMPLES
    )
    train_epochs: float | None = flag(
        None,
        "passes over the training data; a blend ends when one of its datasets has had so many",
        above=0,
    )
    eval_interval: int = flag(1000, "steps between validations", at_least=1)
    eval_iters: int = flag(
        100, "global batches in an evaluation; 0 for none", at_most=limits.STEPS, off={"-1": 0}
    )
    eval_global_batch_size: int = flag(
        0, "samples in each of those; by default as in training", **LENGTH
    )
    eval_micro_batch_size: int = flag(0, "and in each of its forward passes", **LENGTH)
    start_eval_at_iter: int = flag(0, "no validation before this step")
    skip_train: bool = flag(False, "only evaluate")
    phase_transition_iterations: tuple[str, ...] = flag(
        (), "steps, as in 100,250, at which to save and exit for a new blend; see --phase-data-path"
    )
    iterations_to_skip: tuple[int, ...] = flag(
        (), "use up, without training on it, the batch that follows each of these steps"
    )
    result_rejected_tracker_filename: Path | None = flag(
        None, "also skip the steps that failed twice in this file, which only Megatron writes"
    )
    seed: int = flag(1234, "seeds weights, sample order and dropout", below=2**32)
    eod_mask_loss: bool = flag(False, "no loss where the input is the end-of-document token")
    reset_position_ids: bool = flag(False, "learned positions start again with each document")
    reset_attention_mask: bool = flag(False, "a token attends only within its document")
    dataloader_inter_document_masking: bool = flag(
        False, "both of those, also where a document of the index has no end token"
    )
    mtp_loss_mean: str = flag(
        "global",
        "multi-token prediction's loss is a mean over the global batch, within masked documents; "
        "or as in Megatron 0.16 over each microbatch, and across documents",
        choices=("global", "microbatch"),
    )

    data_ranks: int = 1
    mtp_depths: int = 0  # of the model's multi-token prediction, which need labels
    epoch_samples: int = 0  # what --train-epochs comes to, once the data is counted

    def __post_init__(self) -> None:
        at_most_one(self, *LENGTHS)
        if all(getattr(self, name) is None for name in LENGTHS) and not self.skip_train:
            raise UserError(
                "give the length of the run, with --train-iters, --train-samples or --train-epochs"
            )
        parse_transitions(self.phase_transition_iterations)
        for _, size in self._steps:
            self._require_whole_microbatches("--step-batch-size-schedule's batch", size)
        if self._steps:
            derive(self, "global_batch_size", self._steps[-1][1])
            if self.rampup_batch_size or self.global_batch_size != self._steps[-1][1]:
                raise UserError(
                    "--step-batch-size-schedule sets the batch by itself; remove "
                    "--global-batch-size and --rampup-batch-size"
                )
        derive(self, "global_batch_size", self.micro_batch_size * self.data_ranks)
        self._require_whole_microbatches("--global-batch-size", self.global_batch_size)
        first, increment, _ = self._ramp
        self._require_whole_microbatches("--rampup-batch-size's start", first)
        if first < self.global_batch_size:
            self._require_whole_microbatches("--rampup-batch-size's increment", increment)
            growth = self.global_batch_size - first
            require_divisible(
                "the batch's growth", growth, "--rampup-batch-size's increment", increment
            )
        derive(self, "eval_global_batch_size", self.global_batch_size)
        derive(self, "eval_micro_batch_size", self.micro_batch_size)
        size = self.eval_global_batch_size
        self._require_whole_microbatches("--eval-global-batch-size", size, "eval_micro_batch_size")

    def validations_until(self, iteration: int) -> int:
        """How many are due from the start up to this step."""
        before = max(self.start_eval_at_iter - 1, 0) // self.eval_interval
        return max(0, iteration // self.eval_interval - before)

    def is_validated(self, iteration: int) -> bool:
        return iteration % self.eval_interval == 0 and iteration >= self.start_eval_at_iter

    def batch_size_at(self, consumed: int) -> int:
        if self._steps:
            return next(size for start, size in reversed(self._steps) if start <= consumed)
        (first, increment, length), full = self._ramp, self.global_batch_size
        if first == full or consumed > length:
            return full
        return first + increment * int(consumed / (length / ((full - first) / increment)))

    def stretches(
        self, iteration: int = 0, consumed: int = 0, until: int | None = None
    ) -> list[tuple[int, int, int]]:
        """(steps done, samples used, batch size) at each change of size; size 0 marks the end."""
        changes: list[tuple[int, int, int]] = []
        while True:
            size = self.batch_size_at(consumed)
            steps = (self.train_iters or 0) - iteration
            if self.sample_limit:
                steps = (self.sample_limit - consumed) // size
            if until is not None:
                steps = min(steps, until - iteration)
            if steps <= 0:
                return [*changes, (iteration, consumed, 0)]
            if not changes or changes[-1][2] != size:
                changes.append((iteration, consumed, size))
            if later := [start for start, _ in self._steps if start > consumed]:
                steps = min(steps, -((consumed - later[0]) // size))
            elif size != self.global_batch_size:
                starts = range(consumed, consumed + steps * size, size)
                steps = bisect_right(starts, size, key=self.batch_size_at)
            iteration, consumed = iteration + steps, consumed + steps * size

    def end(self, iteration: int = 0, consumed: int = 0) -> tuple[int, int]:
        """The last step and the samples used by then, from a point reached with any batch size."""
        return self.stretches(iteration, consumed)[-1][:2]

    def samples_after(self, steps: float) -> float:
        """The samples of so many steps from the start, even past the end of the run."""
        whole_steps = max(int(steps), 0)
        _, consumed = self._of_length(train_iters=whole_steps).end()
        return consumed + (steps - whole_steps) * self.batch_size_at(consumed)

    def steps_within(self, samples: int) -> int:
        """The steps from the start that so many samples fill."""
        return self._of_length(train_samples=samples).end()[0]

    def _of_length(self, **length: Any) -> "TrainingConfig":
        unset: dict[str, Any] = dict.fromkeys(LENGTHS)
        return replace(self, epoch_samples=0, **(unset | length))

    def next_transition(self, iteration: int, last: int) -> int | None:
        return next((step for step in self.transitions if iteration < step < last), None)

    @property
    def transitions(self) -> list[int]:
        return parse_transitions(self.phase_transition_iterations)

    @property
    def sample_limit(self) -> int:
        """The most samples that the run may use; 0 if its length is in steps."""
        return self.train_samples or self.epoch_samples

    @property
    def is_uncounted(self) -> bool:
        """Whether its length is in epochs of data that was not opened, as in a dry run."""
        return bool(self.train_epochs) and not self.epoch_samples

    @property
    def batch_varies(self) -> bool:
        return len(self._steps) > 1 or self._ramp[0] < self.global_batch_size

    @property
    def planned_samples(self) -> int:
        """What Megatron sizes the data for."""
        return self.sample_limit or (self.train_iters or 0) * self.global_batch_size

    @property
    def microbatches(self) -> int:
        return self.global_batch_size // (self.micro_batch_size * self.data_ranks)

    @cached_property
    def _steps(self) -> list[tuple[int, int]]:
        """Of --step-batch-size-schedule: (samples used, batch size from then on)."""
        text = " ".join(self.step_batch_size_schedule)
        try:
            pairs = (map(_amount, entry.split(":")) for entry in text.replace(",", " ").split())
            steps = sorted((tokens // self.seq_length, size) for tokens, size in pairs)
        except (ValueError, OverflowError):
            steps = []
        is_whole = len(dict(steps)) == len(steps) and all(0 < n <= limits.LENGTH for _, n in steps)
        if text and not (steps and steps[0][0] == 0 and is_whole):
            raise UserError(
                f"--step-batch-size-schedule {text:.80} is no schedule; give TOKENS:BATCH from 0 "
                "up, a sample or more apart, as in 0:768 250B:1536"
            )
        return steps

    @property
    def _ramp(self) -> tuple[int, int, int]:
        first, increment, length = self.rampup_batch_size or (self.global_batch_size, 0, 0)
        return min(first, self.global_batch_size), increment, length

    def _require_whole_microbatches(
        self, name: str, size: int, micro: str = "micro_batch_size"
    ) -> None:
        at_once = getattr(self, micro) * self.data_ranks
        if size % at_once:
            lower = size - size % at_once
            nearest = f"{lower} or {lower + at_once}" if lower else at_once
            raise UserError(
                f"{name} {size} is not divisible by {spell(self, micro, getattr(self, micro))} x "
                f"{self.data_ranks} data ranks; use {nearest}"
            )


def _amount(text: str) -> int:
    """A count such as 768 or 250B."""
    power = "KMBT".find(text[-1:].upper() or "?") + 1
    return int(float(text[:-1] if power else text) * 1000**power)


def parse_transitions(words: Sequence[str]) -> list[int]:
    return sorted(set(transitions_as_given(words)))


def transitions_as_given(words: Sequence[str]) -> list[int]:
    try:
        steps = [int(step) for step in " ".join(words).replace(",", " ").split()]
    except ValueError:
        steps = []
    if words and not (steps and 1 <= min(steps) <= max(steps) <= limits.COUNT):
        raise UserError(
            f"--phase-transition-iterations {' '.join(words)} is not a list of steps; give whole "
            "numbers from 1 up, as in 100,250"
        )
    return steps


@dataclass(frozen=True, kw_only=True)
class PreviewConfig:
    """Ahead of a run."""

    dry_run: bool = flag(False, "check the flags and print the run's costs; needs no data or GPU")
    build_indexes_only: bool = flag(False, "build and cache the sample order, then exit")
    world_size: int | None = flag(
        None, "the ranks that those two assume; by default the fewest that fit", **RANKS
    )
