"""Everything about a run that changes from step to step, apart from its tensors."""

from collections.abc import Collection
from copy import deepcopy
from dataclasses import asdict, dataclass, field, fields
from typing import Any, NamedTuple

from megatron_lite.arguments.flag import dashed
from megatron_lite.arguments.flags.optimizer import PrecisionConfig, ScheduleConfig
from megatron_lite.arguments.flags.run import TrainingConfig
from megatron_lite.arguments.schedule import schedule_of, schedule_of_run
from megatron_lite.checkpoint.format import Manifest
from megatron_lite.messages import UserError, log
from megatron_lite.optim.loss_scaler import LossScale
from megatron_lite.optim.schedule import Schedule
from megatron_lite.training.guards.health import Health
from megatron_lite.training.start import migrations


class ScheduledRates(NamedTuple):
    """What the schedule gives for one step."""

    lr: float
    weight_decay: float
    embedding_lr: float


@dataclass
class Progress:
    """A run's counters, its place in the schedule, its loss scale and its recent losses."""

    schedule: Schedule
    schedule_batch_size: int  # at which the schedule's flags were turned into samples
    loss_scale: LossScale
    iteration: int = 0
    consumed_samples: int = 0
    consumed_valid_samples: int = 0
    schedule_samples: int = 0  # an overflow does not advance the schedule
    health: Health = field(default_factory=Health)

    @classmethod
    def new(
        cls, training: TrainingConfig, schedule: ScheduleConfig, precision: PrecisionConfig
    ) -> "Progress":
        """The progress of a run before its first step."""
        return cls(
            schedule=schedule_of_run(schedule, training),
            schedule_batch_size=training.global_batch_size,
            loss_scale=LossScale.initial(precision.loss_scaling),
        )

    def resume_position(
        self, manifest: Manifest, training: TrainingConfig, vocabulary: int
    ) -> None:
        """Take a checkpoint's step and place in the data, and for training its recent losses."""
        saved = manifest.progress
        self.iteration = saved["iteration"]
        self.consumed_samples = saved["consumed_samples"]
        if training.skip_train:
            return

        self.consumed_valid_samples = saved["consumed_valid_samples"]
        self.health = Health(**deepcopy(manifest.health))
        self.health.on_trial = self.iteration
        if self.iteration in training.transitions or not self.health.losses:
            self.health.forget(vocabulary)
        too_late = manifest.trained_on(training.iterations_to_skip)
        if too_late:
            log.warning(
                "--iterations-to-skip %d has no effect unless you roll back to it", too_late[0]
            )

    def resume_loss_scale(self, manifest: Manifest, precision: PrecisionConfig) -> None:
        """Take a checkpoint's loss scale, if both its run's and this one's are dynamic."""
        saved = manifest.progress
        if precision.dynamic and saved["loss_scale"]:
            self.loss_scale = LossScale(**saved["loss_scale"])

    def resume_schedule(
        self,
        manifest: Manifest,
        config: ScheduleConfig,
        training: TrainingConfig,
        given: Collection[str],
    ) -> None:
        """Take a checkpoint's place in the schedule, and its schedule unless a flag overrides it.

        Flags that give another schedule are refused, unless one of them says which to take.
        `given` names the run's flags, for that message.
        """
        self.schedule_samples = manifest.progress["schedule_samples"]
        saved = Schedule(**manifest.schedule)
        if config.override_scheduler:
            if not migrations.counts_steps_at_final_batch_size(manifest, config, training):
                return
        elif saved == self.schedule:
            return
        elif not config.use_checkpoint_scheduler:
            _require_same_schedule(manifest, config, training, given)
        self.schedule = saved
        self.schedule_batch_size = manifest.progress["schedule_batch_size"]

    @property
    def rates(self) -> ScheduledRates:
        """The learning rates and the weight decay of the next step."""
        return ScheduledRates(
            lr=self.schedule.rate(self.schedule_samples),
            weight_decay=self.schedule.decay(self.schedule_samples),
            embedding_lr=self.schedule.embedding_rate(self.schedule_samples),
        )

    def advance(self, samples: int, overflowed: bool, precision: PrecisionConfig) -> None:
        """Count a step that trained on `samples` samples, and whose fp16 gradients may overflow."""
        self.iteration += 1
        self.health.last_batch = self.consumed_samples
        self.consumed_samples += samples
        if not overflowed:
            self.schedule_samples += samples
        self.loss_scale = self.loss_scale.after_step(overflowed, precision.loss_scaling)

    def skip(self, samples: int) -> None:
        """Count a step whose batch is used up without training. The schedule stays where it is."""
        log.info("  passed over the batch of iteration %d", self.iteration + 1)
        self.iteration += 1
        self.consumed_samples += samples

    def state(self, precision: PrecisionConfig) -> dict[str, Any]:
        """The counters and the loss scale, as a checkpoint's manifest stores them."""
        state = asdict(self)
        # These have their own places in the manifest.
        del state["schedule"]
        del state["health"]
        if not precision.dynamic:
            state["loss_scale"] = None
        return state


def _require_same_schedule(
    manifest: Manifest, config: ScheduleConfig, training: TrainingConfig, given: Collection[str]
) -> None:
    """Refuse flags that do not give the saved schedule, at the batch size that it was made for."""
    saved = Schedule(**manifest.schedule)
    batch_size = manifest.progress["schedule_batch_size"]
    run_samples = training.sample_limit or (training.train_iters or 0) * batch_size
    asked = schedule_of(config, batch_size, run_samples)
    if asked != saved and training.batch_varies:
        asked = schedule_of_run(config, training)

    counts_steps = not training.sample_limit and not training.batch_varies
    for item in fields(Schedule):
        name = item.name
        old = getattr(saved, name)
        new = getattr(asked, name)
        if old == new:
            continue
        if name.endswith("_samples") and counts_steps:
            name = name.replace("samples", "iters")
            old = f"{old / batch_size:.12g}"
            new = f"{new / batch_size:.12g}"
        flag = _describe_schedule_flag(name, config, given)
        raise UserError(
            f"{flag} is {new}, but the checkpoint's is {old}; "
            "give --override-opt_param-scheduler to take the new schedule, or "
            "--use-checkpoint-opt_param-scheduler to keep the saved one"
        )


def _describe_schedule_flag(name: str, config: ScheduleConfig, given: Collection[str]) -> str:
    """Name a value of the schedule by the flag that the user gave for it, or that it follows."""
    option = dashed(name)
    name_in_steps = name.replace("samples", "iters")
    is_decay_length = name.startswith("lr_decay_") and "style" not in name
    if name != name_in_steps and name_in_steps in given:
        option = f"{dashed(name_in_steps)}, in samples,"
    elif is_decay_length and name not in given:
        option += ", which by default follows --train-iters, --train-samples or --train-epochs,"
    if name.startswith("lr_warmup_") and config.lr_warmup_fraction:
        return f"the warm-up from --lr-warmup-fraction, as {option},"
    return option
