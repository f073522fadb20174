"""The flags for a run's batch sizes, length and evaluation, and for previewing a run."""

import math
from dataclasses import dataclass
from functools import cached_property

from megatron_lite import limits
from megatron_lite.arguments.batch_schedule import (
    BatchChange,
    BatchSchedule,
    Rampup,
    Stretch,
    parse_batch_changes,
)
from megatron_lite.arguments.flag import (
    LENGTH,
    RANKS,
    REQUIRED,
    at_most_one,
    dashed,
    derive,
    flag,
    spell,
)
from megatron_lite.arguments.phases import parse_transitions
from megatron_lite.messages import UserError, require_divisible
from megatron_lite.storage import AnyPath

RUN_LENGTH_FLAGS = ("train_iters", "train_samples", "train_epochs")


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """Batch sizes, the length of the run, and evaluation."""

    seq_length: int = flag(REQUIRED, "tokens in a sample", **LENGTH)
    micro_batch_size: int = flag(
        REQUIRED, "samples in one forward pass of a data-parallel rank", **LENGTH
    )
    global_batch_size: int = flag(
        0,
        "samples in one optimizer step, over all data-parallel ranks and gradient accumulation; by "
        "default that of the run being resumed, or else one microbatch for each data-parallel rank",
        **LENGTH,
    )
    rampup_batch_size: tuple[int, int, int] | None = flag(
        None,
        "START INCREMENT SAMPLES: grow the global batch from START to --global-batch-size, by "
        "INCREMENT at a time, over the first SAMPLES samples",
        at_least=1,
        at_most=limits.SAMPLES,
    )
    step_batch_size_schedule: tuple[str, ...] = flag(
        (),
        "TOKENS:BATCH ..., as in 0:768 250B:1536: the global batch size is BATCH once the run has "
        "consumed TOKENS tokens",
    )
    train_iters: int | None = flag(
        None, "length of the run in optimizer steps", at_most=limits.STEPS
    )
    train_samples: int | None = flag(
        None, "length of the run in samples; with --sft, in conversations", at_most=limits.SAMPLES
    )
    train_epochs: float | None = flag(
        None,
        "length of the run in passes over the training data; a blend ends when one of its datasets "
        "has had this many",
        above=0,
    )
    eval_interval: int = flag(1000, "steps between validations", at_least=1)
    eval_iters: int = flag(
        100,
        "global batches in each validation and in the final test; 0 turns evaluation off",
        at_most=limits.STEPS,
        off={"-1": 0},
    )
    eval_global_batch_size: int = flag(
        0, "samples in a global batch of evaluation; by default --global-batch-size", **LENGTH
    )
    eval_micro_batch_size: int = flag(
        0, "samples in one forward pass of evaluation; by default --micro-batch-size", **LENGTH
    )
    start_eval_at_iter: int = flag(0, "run no periodic validation before this step")
    eval_tasks: tuple[str, ...] = flag(
        (), "lm-eval's tasks, by name or as YAML files, to score at each validation and at the end"
    )
    eval_tasks_limit: int | None = flag(
        None, "score only this many documents of each of --eval-tasks", at_least=1
    )
    eval_tasks_chat: bool = flag(False, "put each prompt of --eval-tasks in the chat template")
    trust_tasks: bool = flag(
        False, "let your own files among --eval-tasks, and tasks such as HumanEval, run code"
    )
    skip_train: bool = flag(False, "evaluate the loaded model, and do not train")
    phase_transition_iterations: tuple[str, ...] = flag(
        (),
        "steps, as in 100,250, at which the data blend may change: the run saves and exits at "
        "each, or goes on if --phase-data-path gives the next blend",
    )
    iterations_to_skip: tuple[int, ...] = flag(
        (), "consume, without training on it, the batch that follows each of these steps"
    )
    result_rejected_tracker_filename: AnyPath | None = flag(
        None,
        "a tracker file of rejected results, which only Megatron writes; the steps that failed "
        "twice in it are added to --iterations-to-skip",
    )
    seed: int = flag(
        1234, "random seed of the initial weights, the sample order and dropout", below=2**32
    )
    eod_mask_loss: bool = flag(
        False, "mask the loss at positions whose input is the end-of-document token"
    )
    reset_position_ids: bool = flag(
        False, "restart learned position embeddings after each end-of-document token"
    )
    reset_attention_mask: bool = flag(
        False, "document masking: a token attends only to tokens of its own document"
    )
    dataloader_inter_document_masking: bool = flag(
        False,
        "turn on --reset-attention-mask and --reset-position-ids, and also end a document where "
        "the dataset's index does, even with no end-of-document token there",
    )
    mtp_loss_mean: str = flag(
        "global",
        "how the multi-token prediction (MTP) loss is averaged: global is over the global batch, "
        "with no label from beyond a document mask; microbatch is over each microbatch and across "
        "documents, as in Megatron 0.16",
        choices=("global", "microbatch"),
    )

    # These are not flags. They follow from the layout, the model and the data.
    data_ranks: int = 1  # the data-parallel size
    mtp_depths: int = 0  # the model's MTP blocks, each of which needs labels
    epoch_samples: int = 0  # what --train-epochs comes to, once the data is counted
    pads_batches: bool = False  # in an elastic job, the data ranks need not divide a batch
    # That job's `micro_batch_size` and `data_ranks` when it has all its nodes.
    full_size: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        self._require_one_length()
        parse_transitions(self.phase_transition_iterations)  # refuses a malformed list
        self._settle_global_batch_size()
        self._check_rampup()
        self._settle_eval_batch_sizes()
        self._check_task_flags()

    # The length of the run

    @property
    def sample_limit(self) -> int:
        """The most samples that the run may consume; 0 if its length is given in steps."""
        return self.train_samples or self.epoch_samples

    @property
    def is_uncounted(self) -> bool:
        """Whether the run's length is in epochs of data that was not opened, as in a dry run."""
        return bool(self.train_epochs) and not self.epoch_samples

    @property
    def planned_samples(self) -> int:
        """The number of training samples that Megatron builds the dataset's sample order for."""
        if self.sample_limit:
            return self.sample_limit
        return (self.train_iters or 0) * self.global_batch_size

    def end(self, iteration: int = 0, consumed: int = 0) -> tuple[int, int]:
        """The run's last step, and the samples consumed by then.

        The count starts at step `iteration`, with `consumed` samples behind it. A resumed run may
        have reached that point with another batch size.
        """
        end = self.stretches(iteration, consumed)[-1]
        return end.iteration, end.consumed_samples

    # The batch size

    @property
    def microbatches(self) -> int:
        """The microbatches that each data-parallel rank runs in a step, at the final batch size."""
        return self.padded(self.global_batch_size) // (self.micro_batch_size * self.data_ranks)

    def padded(self, batch_size: int, micro_batch_size: int | None = None) -> int:
        """A batch's size with the padding that gives all data ranks equally many microbatches."""
        multiple = (micro_batch_size or self.micro_batch_size) * self.data_ranks
        return math.ceil(batch_size / multiple) * multiple

    @property
    def batch_divisor(self) -> int:
        """The greatest common divisor of all the run's global batch sizes."""
        return self._batch_schedule.divisor

    @property
    def batch_varies(self) -> bool:
        """Whether the global batch size changes during the run."""
        return self._batch_schedule.varies

    def batch_size_at(self, consumed: int) -> int:
        """The global batch size of the step that follows `consumed` samples."""
        return self._batch_schedule.size_at(consumed)

    def stretches(
        self, iteration: int = 0, consumed: int = 0, until: int | None = None
    ) -> list[Stretch]:
        """Divide the rest of the run, or its steps up to `until`, into stretches of one batch size.

        The last entry has a batch size of 0, and marks the end.
        """
        schedule = self._batch_schedule
        if self.sample_limit:
            return schedule.stretches(
                iteration, consumed, last_iteration=until, sample_limit=self.sample_limit
            )
        last_iteration = self.train_iters or 0
        if until is not None:
            last_iteration = min(last_iteration, until)
        return schedule.stretches(iteration, consumed, last_iteration=last_iteration)

    def samples_after(self, steps: float) -> float:
        """The samples that the first `steps` steps consume, even past the end of the run."""
        full_steps = max(int(steps), 0)
        consumed = self._batch_schedule.stretches(last_iteration=full_steps)[-1].consumed_samples
        return consumed + (steps - full_steps) * self.batch_size_at(consumed)

    def steps_within(self, samples: int) -> int:
        """The number of full steps that the first `samples` samples make."""
        return self._batch_schedule.stretches(sample_limit=samples)[-1].iteration

    @cached_property
    def _batch_changes(self) -> list[BatchChange]:
        return parse_batch_changes(self.step_batch_size_schedule, self.seq_length)

    @cached_property
    def _batch_schedule(self) -> BatchSchedule:
        rampup = None
        if self.rampup_batch_size:
            requested = Rampup(*self.rampup_batch_size)
            if requested.start_size < self.global_batch_size:
                rampup = requested
        return BatchSchedule(self.global_batch_size, rampup, self._batch_changes)

    # Validation and phases

    def is_validated(self, iteration: int) -> bool:
        """Whether a periodic validation follows this step."""
        return iteration % self.eval_interval == 0 and iteration >= self.start_eval_at_iter

    def validations_until(self, iteration: int) -> int:
        """The number of periodic validations from the start of the run through this step."""
        too_early = max(self.start_eval_at_iter - 1, 0) // self.eval_interval
        return max(0, iteration // self.eval_interval - too_early)

    @property
    def transitions(self) -> list[int]:
        """The steps at which a new phase of training begins, in order."""
        return parse_transitions(self.phase_transition_iterations)

    def next_transition(self, iteration: int, last: int) -> int | None:
        """The first phase transition after step `iteration` and before step `last`, if any."""
        for step in self.transitions:
            if iteration < step < last:
                return step
        return None

    # Checks and derived defaults

    def _require_one_length(self) -> None:
        at_most_one(self, *RUN_LENGTH_FLAGS)
        has_length = any(getattr(self, name) is not None for name in RUN_LENGTH_FLAGS)
        if not has_length and not self.skip_train:
            raise UserError(
                "give the length of the run, with --train-iters, --train-samples or --train-epochs"
            )

    def _settle_global_batch_size(self) -> None:
        """Fill in and check `global_batch_size`, which is the last size of any batch schedule."""
        for change in self._batch_changes:
            self._require_full_microbatches("--step-batch-size-schedule's batch", change.batch_size)
        if self._batch_changes:
            final_size = self._batch_changes[-1].batch_size
            derive(self, "global_batch_size", final_size)
            if self.rampup_batch_size or self.global_batch_size != final_size:
                raise UserError(
                    "--step-batch-size-schedule sets the batch by itself; remove "
                    "--global-batch-size and --rampup-batch-size"
                )
        derive(self, "global_batch_size", self.micro_batch_size * self.data_ranks)
        self._require_full_microbatches("--global-batch-size", self.global_batch_size)

    def _check_rampup(self) -> None:
        rampup = self._batch_schedule.rampup
        if rampup is None:
            return
        self._require_full_microbatches("--rampup-batch-size's start", rampup.start_size)
        self._require_full_microbatches("--rampup-batch-size's increment", rampup.increment)
        growth = self.global_batch_size - rampup.start_size
        require_divisible(
            "the batch's growth", growth, "--rampup-batch-size's increment", rampup.increment
        )

    def _check_task_flags(self) -> None:
        for name in ("eval_tasks_limit", "eval_tasks_chat", "trust_tasks"):
            if getattr(self, name) and not self.eval_tasks:
                raise UserError(f"{dashed(name)} goes with --eval-tasks; remove it")

    def _settle_eval_batch_sizes(self) -> None:
        derive(self, "eval_global_batch_size", self.global_batch_size)
        derive(self, "eval_micro_batch_size", self.micro_batch_size)
        self._require_full_microbatches(
            "--eval-global-batch-size", self.eval_global_batch_size, "eval_micro_batch_size"
        )

    def _require_full_microbatches(
        self, subject: str, batch_size: int, microbatch_field: str = "micro_batch_size"
    ) -> None:
        """Refuse a batch size that does not give every data rank a number of full microbatches."""
        microbatch_size = getattr(self, microbatch_field)
        smallest_batch = microbatch_size
        divisor = spell(self, microbatch_field, microbatch_size)
        if not self.pads_batches:
            smallest_batch *= self.data_ranks
            divisor += f" x {self.data_ranks} data ranks"
        remainder = batch_size % smallest_batch
        if not remainder:
            return
        lower = batch_size - remainder
        higher = lower + smallest_batch
        nearest = f"{lower} or {higher}" if lower else str(higher)
        raise UserError(f"{subject} {batch_size} is not divisible by {divisor}; use {nearest}")


@dataclass(frozen=True, kw_only=True)
class PreviewConfig:
    """Checking and preparing a run without training."""

    dry_run: bool = flag(
        False, "check the flags, print the run's costs, and exit; needs no data or GPU"
    )
    build_indexes_only: bool = flag(False, "build and cache the sample order, then exit")
    world_size: int | None = flag(
        None,
        "number of ranks that --dry-run and --build-indexes-only assume; by default the fewest "
        "that the parallel sizes allow",
        **RANKS,
    )
