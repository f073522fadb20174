"""Scoring --eval-tasks during a run. The first rank does it, on an unsharded copy of the model."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import torch

from megatron_lite.allocation import allocating
from megatron_lite.messages import UserError, log
from megatron_lite.parallel.gathered import GatheredWeights
from megatron_lite.parallel.pieces import WeightSource
from megatron_lite.parallel.zero.bucket import WEIGHT
from megatron_lite.runtime.stopping import Stopper
from megatron_lite.step.runner import StepRunner


class Tasks(Protocol):
    """What scores a model in one process. `RunTasks` in inference/eval_tasks.py is one."""

    def score(
        self,
        weights: WeightSource,
        device: torch.device,
        limit: int | None,
        is_interrupted: Callable[[], bool],
    ) -> dict[str, float]:
        """Return each metric on `limit` documents of each task, or none if interrupted."""


@dataclass(frozen=True)
class TaskScorer:
    """Scores the tasks with a run's present weights. Every rank calls its methods together."""

    tasks: Tasks
    limit: int | None
    runner: StepRunner
    stopper: Stopper
    long_timeout: Callable[[], AbstractContextManager[None]]

    def check(self) -> None:
        """Try one document of each task, so that a task that cannot work is refused at once."""
        with self.long_timeout():
            weights = self._gather()
            if weights:
                self._score(weights, limit=1)

    def scores(self) -> dict[str, float]:
        """Return the scores on the first rank. A failure costs a notice, and never the run."""
        with self.long_timeout():
            weights = self._gather()
            try:
                return self._score(weights, self.limit) if weights else {}
            except UserError as failure:
                log.warning("--eval-tasks has no scores this time: %s", failure)
                return {}

    def _gather(self) -> WeightSource | None:
        """Copy the weights to the first rank. The others get None."""
        model = self.runner.model
        assert model.store
        with allocating("the copy of the weights for --eval-tasks"):
            self.runner.make_room()
            weights = GatheredWeights(model.store.pieces(WEIGHT, once=True), model.groups)
        return weights if model.groups.host.index == 0 else None

    def _score(self, weights: WeightSource, limit: int | None) -> dict[str, float]:
        with allocating("the copy of the model for --eval-tasks"):
            device = self.runner.model.groups.device
            return self.tasks.score(weights, device, limit, self.stopper.has_signal)
