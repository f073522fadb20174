"""The global batch size over a run: constant, ramped up linearly, or changed at given tokens.

As in Megatron, the batch size is a function of the samples consumed so far.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from megatron_lite import limits
from megatron_lite.messages import UserError

_MULTIPLIERS = {"K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}


class Rampup(NamedTuple):
    """The three values of `--rampup-batch-size`, which grows the batch linearly."""

    start_size: int
    increment: int
    samples: int  # after which the batch has its full size


class BatchChange(NamedTuple):
    """An entry of `--step-batch-size-schedule`: the batch size from a count of samples on."""

    consumed_samples: int
    batch_size: int


class Stretch(NamedTuple):
    """The start of a series of steps that have one batch size. A size of 0 marks the run's end."""

    iteration: int
    consumed_samples: int
    batch_size: int


@dataclass(frozen=True)
class BatchSchedule:
    """The global batch size as a function of the samples consumed.

    With neither `rampup` nor `changes`, it is constant. It never has both.
    """

    final_size: int
    rampup: Rampup | None = None  # its start is below `final_size`
    changes: Sequence[BatchChange] = ()  # sorted, and the first is at sample 0

    @property
    def varies(self) -> bool:
        return self.rampup is not None or len(self.changes) > 1

    @property
    def divisor(self) -> int:
        """The greatest common divisor of all the batch sizes."""
        sizes = [self.final_size, *(change.batch_size for change in self.changes)]
        if self.rampup:
            sizes += [self.rampup.start_size, self.rampup.increment]
        return math.gcd(*sizes)

    def size_at(self, consumed: int) -> int:
        """The batch size of the step that follows `consumed` samples."""
        for change in reversed(self.changes):
            if change.consumed_samples <= consumed:
                return change.batch_size
        rampup = self.rampup
        if rampup is None or consumed > rampup.samples:
            return self.final_size
        # The divisions are Megatron's, in floating point, so the batch grows at the same steps.
        increments = (self.final_size - rampup.start_size) / rampup.increment
        samples_per_increment = rampup.samples / increments
        return rampup.start_size + rampup.increment * int(consumed / samples_per_increment)

    def stretches(
        self,
        iteration: int = 0,
        consumed: int = 0,
        *,
        last_iteration: int | None = None,
        sample_limit: int | None = None,
    ) -> list[Stretch]:
        """Divide the steps from a given point on into stretches that have one batch size.

        The steps end at `last_iteration`, or before a batch would pass `sample_limit`, whichever
        is sooner; give at least one. The last entry marks that end.
        """
        stretches: list[Stretch] = []
        while True:
            size = self.size_at(consumed)
            step_limits = []
            if last_iteration is not None:
                step_limits.append(last_iteration - iteration)
            if sample_limit is not None:
                step_limits.append((sample_limit - consumed) // size)
            steps_left = min(step_limits)
            if steps_left <= 0:
                stretches.append(Stretch(iteration, consumed, batch_size=0))
                return stretches

            if not stretches or stretches[-1].batch_size != size:
                stretches.append(Stretch(iteration, consumed, size))
            steps = self._steps_at_size(size, consumed, steps_left)
            iteration += steps
            consumed += steps * size

    def _steps_at_size(self, size: int, consumed: int, steps_left: int) -> int:
        """How many of the next `steps_left` steps come before the batch size may change."""
        for change in self.changes:
            if change.consumed_samples > consumed:
                steps_to_change = (change.consumed_samples - consumed + size - 1) // size
                return min(steps_left, steps_to_change)
        if size == self.final_size:
            return steps_left
        # Within a ramp-up, search for the first step that has a larger batch.
        consumed_before_each_step = range(consumed, consumed + steps_left * size, size)
        return bisect_right(consumed_before_each_step, size, key=self.size_at)


def parse_batch_changes(words: Sequence[str], seq_length: int) -> list[BatchChange]:
    """Parse the TOKENS:BATCH entries of `--step-batch-size-schedule`, and sort them."""
    text = " ".join(words)
    if not text:
        return []
    entries = text.replace(",", " ").split()
    try:
        changes = sorted(_parse_change(entry, seq_length) for entry in entries)
    except (ValueError, OverflowError):
        changes = []
    if not _is_schedule(changes):
        raise UserError(
            f"--step-batch-size-schedule {text:.80} is no schedule; give TOKENS:BATCH from 0 "
            "up, a sample or more apart, as in 0:768 250B:1536"
        )
    return changes


def _parse_change(entry: str, seq_length: int) -> BatchChange:
    tokens, batch_size = entry.split(":")
    return BatchChange(_parse_count(tokens) // seq_length, _parse_count(batch_size))


def _parse_count(text: str) -> int:
    """Parse a count that may end in K, M, B or T, such as 768 or 250B."""
    suffix = text[-1:].upper()
    if suffix in _MULTIPLIERS:
        return int(float(text[:-1]) * _MULTIPLIERS[suffix])
    return int(float(text))


def _is_schedule(changes: Sequence[BatchChange]) -> bool:
    """Whether sorted changes begin at sample 0, lie a sample or more apart, and have sane sizes."""
    if not changes or changes[0].consumed_samples != 0:
        return False
    starts = {change.consumed_samples for change in changes}
    if len(starts) < len(changes):
        return False
    return all(0 < change.batch_size <= limits.LENGTH for change in changes)
