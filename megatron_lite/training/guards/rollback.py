"""`--rollback-on-spike`: recovering from a loss spike by skipping batches, with no one's help.

If the weights still do well on the batch before the spike, the spike's own batch is skipped. If
not, earlier batches harmed them, and the run goes back to a good checkpoint and skips those.
"""

import math
from typing import NoReturn

from megatron_lite.arguments.flags.checkpoint import GuardConfig
from megatron_lite.arguments.flags.run import TrainingConfig
from megatron_lite.messages import UserError, log
from megatron_lite.step.runner import StepRunner
from megatron_lite.training.checkpoints import Checkpoints
from megatron_lite.training.evaluation import LossProbe
from megatron_lite.training.guards.health import (
    RECENT_STEPS,
    RollbackRecord,
    highest_ordinary_loss,
)
from megatron_lite.training.progress import Progress
from megatron_lite.training.result import RollBack

WIDENING = 4  # each rollback that did not help multiplies the batches that the next skips by this


class RollbackGuard:
    """Decides which batches to skip after a loss spike, and which checkpoint to go back to.

    Its methods raise `RollBack` to go back. A `symptom` is what went wrong, as a message begins.
    """

    def __init__(
        self,
        config: GuardConfig,
        training: TrainingConfig,
        runner: StepRunner,
        progress: Progress,
        probe: LossProbe,
        checkpoints: Checkpoints,
    ) -> None:
        self._config = config
        self._training = training
        self._model = runner.model
        self._optimizer = runner.optimizer
        self._progress = progress
        self._health = progress.health
        self._probe = probe
        self._checkpoints = checkpoints
        self._batch_before_last: int | None = None  # its first sample

    def accept_step(self) -> None:
        """Note that the present step's update will be made, for `check_last_update`."""
        self._batch_before_last = self._health.last_batch

    def reject_step(self, loss: float, figures: str, causes: str) -> None:
        """Record that the batch of a spike is skipped, or roll back if the weights are harmed.

        `loss` is the spike's. For the notice, `figures` describes it and `causes` explains it.
        """
        iteration = self._progress.iteration
        usual = self._health.usual_loss
        symptom = f"at iteration {iteration + 1} {figures}, against a usual loss of {usual:.4g}"
        symptom += f" ({causes[0].lower()}{causes[1:]})"
        if self._health.last_batch is not None:
            # Sound weights make an ordinary loss, and one nearer to the usual than to the spike.
            limit = highest_ordinary_loss(usual)
            if loss > limit:
                limit = min(limit, (usual + loss) / 2)
            are_weights_sound = self._probe.loss_on_last_batch() <= limit  # False for a NaN
            if not are_weights_sound:
                self._roll_back(symptom)
        self._record(symptom, iteration, [iteration])

    def check_last_update(self) -> None:
        """Roll back if the last step of a run or a phase did harm, which no next step can show."""
        if not self._config.rollback_on_spike or self._health.last_batch is None:
            return
        loss = self._probe.loss_on_last_batch()
        # An update flatters the batch that it was made for, so the one before is tried too.
        if self._health.is_ordinary(loss) and self._batch_before_last is not None:
            loss = self._probe.loss_on_batch(self._batch_before_last)
        if not self._health.is_ordinary(loss):
            self._roll_back(
                f"after iteration {self._progress.iteration} the loss is {loss:.4g}, against a "
                f"usual loss of {self._health.usual_loss:.4g}"
            )

    def require_finite_weights(self) -> None:
        """Keep weights that are not finite from being saved: roll back if allowed, or else stop.

        An update can ruin them though its loss and gradient were fine.
        """
        # An infinity in a buffer is allowed, since it may be a mask's.
        has_nan_buffer = any(bool(buffer.isnan().any()) for buffer in self._model.buffers())
        [ranks_with_nan_buffer] = self._model.groups.host.count(has_nan_buffer)
        if math.isfinite(self._optimizer.weight_norm()) and not ranks_with_nan_buffer:
            return
        symptom = f"after iteration {self._progress.iteration} the weights are not finite, or vast"
        if self._config.rollback_on_spike:
            self._roll_back(symptom)
        raise UserError(
            f"{symptom}, so they are not saved; go on from the last checkpoint with a lower --lr "
            "or --weight-decay, or a larger --adam-eps"
        )

    def _roll_back(self, symptom: str) -> NoReturn:
        """Blame the latest batches, and go back to the newest good checkpoint before them."""
        starting_points = self._starting_points()
        blamed = self._batches_to_blame(starting_points)
        if not blamed:
            raise UserError(
                f"{symptom}, and there is no good checkpoint to roll back to; give --ckpt-step an "
                "earlier one, or a lower --lr"
            )
        first_blamed = blamed[0]
        # Batches that were skipped since the harm was done were blamed for it, wrongly.
        self._health.rollbacks[:] = [
            record
            for record in self._health.rollbacks
            if not (_only_skipped(record) and record["went_to"] > first_blamed)
        ]
        target = max(point for point in starting_points if point <= first_blamed)
        self._record(symptom, target, blamed)
        raise RollBack(target)

    def _starting_points(self) -> list[int]:
        """The earlier iterations of this phase from which the run could start again."""
        now = self._progress.iteration
        # The data of an earlier phase is not at hand, so a rollback stays within this one.
        phase_start = max((step for step in self._training.transitions if step < now), default=0)
        points = self._checkpoints.starting_points(self._training.global_batch_size)
        return [step for step in points if phase_start <= step < now]

    def _batches_to_blame(self, starting_points: list[int]) -> list[int]:
        """The latest batches that were trained on: one, or more if rollbacks here did not help."""
        now = self._progress.iteration
        failed_rollbacks = 0
        for record in self._health.rollbacks:
            if not _only_skipped(record) and abs(now - record["iteration"]) < RECENT_STEPS:
                failed_rollbacks += 1
        wanted = WIDENING**failed_rollbacks

        skipped = self._health.skipped | set(self._training.iterations_to_skip)
        blamed: list[int] = []
        for batch in reversed(range(min(starting_points, default=now), now)):
            if len(blamed) == wanted:
                break
            if batch not in skipped:
                blamed.append(batch)
        return sorted(blamed)

    def _record(self, symptom: str, target: int, batches: list[int]) -> None:
        """Count a rollback against --max-rollbacks, keep it for checkpoints, and give a notice."""
        rollbacks = self._health.rollbacks
        most = self._config.max_rollbacks
        now = self._progress.iteration
        if len(rollbacks) >= most:
            raise UserError(
                f"{symptom}, and --max-rollbacks {most} is used up; go on from the last checkpoint "
                "with a lower --lr or mended data, or raise that limit"
            )
        rollbacks.append(RollbackRecord(iteration=now + 1, went_to=target, skipped=batches))
        origin = f"iteration {target}"
        if target == now:
            origin += ", whose weights are unharmed"
        log.warning(
            "%s. Rollback %d of at most %d: going on from %s, as with --iterations-to-skip %s",
            symptom,
            len(rollbacks),
            most,
            origin,
            " ".join(map(str, batches)),
        )


def _only_skipped(record: RollbackRecord) -> bool:
    """Whether this rollback only skipped the spike's batch, and went back to no checkpoint."""
    return record["went_to"] == record["iteration"] - 1
