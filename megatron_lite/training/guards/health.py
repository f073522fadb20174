"""A run's record of its own loss: what is ordinary, and which checkpoint is known to be good.

A checkpoint is "on trial", or not yet validated, until the next loss comes in, since that is the
first loss that its weights make.
"""

import math
import statistics
from dataclasses import dataclass, field
from typing import TypedDict

SPIKY_LOSS_FACTOR = 1.25  # times the usual loss
LARGE_NORM_FACTOR = 10.0  # times the median gradient norm
LEAST_SPIKE = 0.1  # a loss near 0 can double by chance
RECENT_STEPS = 20
FEWEST_RECENT_STEPS = 5  # whose median means something


class RollbackRecord(TypedDict):
    """One rollback, or one skipped batch, as a checkpoint's manifest stores it."""

    iteration: int  # of the spike
    went_to: int  # the iteration from which the run went on
    skipped: list[int]  # the batches, as --iterations-to-skip would name them


@dataclass
class Health:
    """The recent losses and gradient norms, the last good checkpoint, and the rollbacks so far.

    A checkpoint's manifest stores these fields by their names.
    """

    losses: list[float] = field(default_factory=list)  # of the recent steps
    norms: list[float] = field(default_factory=list)  # of the same steps' gradients
    best: float | None = None  # the lowest median of `losses` in this phase
    last_batch: int | None = None  # the first sample of the last batch that was trained on
    good: int | None = None  # the iteration of the newest checkpoint that passed its trial
    on_trial: int | None = None  # the iteration of a checkpoint whose weights have made no loss yet
    rollbacks: list[RollbackRecord] = field(default_factory=list)

    @property
    def has_enough_steps(self) -> bool:
        """Whether enough steps are recorded to tell a spike from an ordinary step."""
        return len(self.losses) >= FEWEST_RECENT_STEPS

    @property
    def recent_loss(self) -> float:
        """The median loss of the recent steps, or infinity if there are none."""
        if not self.losses:
            return math.inf
        return statistics.median(self.losses)

    @property
    def usual_loss(self) -> float:
        """The lowest median loss of this phase, so that a slow divergence does not raise it."""
        if self.best is None:
            return self.recent_loss
        return min(self.recent_loss, self.best)

    @property
    def skipped(self) -> set[int]:
        """The batches that rollbacks have skipped, as --iterations-to-skip would name them."""
        return {batch for rollback in self.rollbacks for batch in rollback["skipped"]}

    def is_ordinary(self, loss: float) -> bool:
        """Whether a loss is finite, and no spike above the usual loss."""
        return math.isfinite(loss) and loss <= highest_ordinary_loss(self.usual_loss)

    def is_large_norm(self, norm: float) -> bool:
        """Whether a gradient's norm is far above the median of the recent steps'."""
        if len(self.norms) < FEWEST_RECENT_STEPS:
            return False
        return norm > LARGE_NORM_FACTOR * statistics.median(self.norms)

    def judge(self, loss: float) -> None:
        """End the trial of the newest checkpoint, which is good if this loss of it is ordinary."""
        if self.on_trial is not None and self.is_ordinary(loss):
            self.good = self.on_trial
        self.on_trial = None

    def record_step(self, loss: float, norm: float) -> None:
        """Add a step's loss and gradient norm to the recent ones, and end any trial by it."""
        self.judge(loss)
        if not math.isfinite(loss + norm):
            return
        # Among the first few steps, a diverged loss would soon be the median, so it is left out.
        if not self.has_enough_steps and loss > highest_ordinary_loss(self.recent_loss):
            return
        self.losses = [*self.losses, loss][-RECENT_STEPS:]
        self.norms = [*self.norms, norm][-RECENT_STEPS:]
        if self.has_enough_steps:
            self.best = self.usual_loss

    def forget(self, vocabulary: int) -> None:
        """Forget the recent steps before new data, whose loss may be as high as a blind guess's.

        A run that has just diverged keeps them, so that its loss does not come to look ordinary.
        """
        self.last_batch = None
        if not self.losses or self.is_ordinary(min(self.losses[-2:])):
            self.losses = []
            self.norms = []
            self.best = math.log(vocabulary)


def highest_ordinary_loss(usual: float, factor: float = SPIKY_LOSS_FACTOR) -> float:
    """The highest loss that is not a spike, where the usual loss is `usual`."""
    return max(factor * usual, usual + LEAST_SPIKE)
