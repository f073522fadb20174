"""What a run knows of its own loss: what is ordinary, and which checkpoint is known to be good.

A checkpoint is on trial until the next loss comes in, since that is the first made by its weights.
"""

import math
import statistics
from dataclasses import dataclass, field
from typing import Any

SPIKY_LOSS, LARGE_GRADIENT = 1.25, 10.0  # times the usual
LEAST_RISE = 0.1  # a loss near 0 can double by chance
RECENT_STEPS, FEWEST_RECENT_STEPS = 20, 5


@dataclass
class Health:
    losses: list[float] = field(default_factory=list)  # of the recent steps
    norms: list[float] = field(default_factory=list)
    best: float | None = None  # the lowest median of `losses` in this phase
    last_batch: int | None = None  # the first sample of the last batch that was trained on
    good: int | None = None  # the iteration of the newest checkpoint that passed its trial
    on_trial: int | None = None  # that of a checkpoint whose weights have made no loss yet
    # Each: the "iteration" of a spike, the one it "went_to", and the batches that are "skipped".
    rollbacks: list[dict[str, Any]] = field(default_factory=list)

    @property
    def recent(self) -> float:
        return statistics.median(self.losses) if self.losses else math.inf

    @property
    def usual(self) -> float:
        return self.recent if self.best is None else min(self.recent, self.best)

    @property
    def skipped(self) -> set[int]:
        return {batch for rollback in self.rollbacks for batch in rollback["skipped"]}

    def is_ordinary(self, loss: float) -> bool:
        return math.isfinite(loss) and loss <= highest_ordinary(self.usual)

    def is_large(self, norm: float) -> bool:
        is_known = len(self.norms) >= FEWEST_RECENT_STEPS
        return is_known and norm > LARGE_GRADIENT * statistics.median(self.norms)

    def judge(self, loss: float) -> None:
        if self.on_trial is not None and self.is_ordinary(loss):
            self.good = self.on_trial
        self.on_trial = None

    def note(self, loss: float, norm: float) -> None:
        self.judge(loss)
        is_known = len(self.losses) >= FEWEST_RECENT_STEPS
        # Among the first few steps, a diverged loss would soon be the median, so it is left out.
        if math.isfinite(loss + norm) and (is_known or loss <= highest_ordinary(self.recent)):
            self.losses = [*self.losses, loss][-RECENT_STEPS:]
            self.norms = [*self.norms, norm][-RECENT_STEPS:]
            self.best = self.usual if len(self.losses) >= FEWEST_RECENT_STEPS else self.best

    def forget(self, vocabulary: int) -> None:
        """For new data, whose loss may be up to a blind guess's. A diverged run keeps its past."""
        self.last_batch = None
        if not self.losses or self.is_ordinary(min(self.losses[-2:])):
            self.losses, self.norms, self.best = [], [], math.log(vocabulary)


def highest_ordinary(usual: float) -> float:
    return max(SPIKY_LOSS * usual, usual + LEAST_RISE)
