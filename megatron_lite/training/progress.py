"""Everything about a run that changes from step to step, apart from its tensors."""

from copy import deepcopy
from dataclasses import asdict, dataclass, field, fields
from typing import Any, NamedTuple

from megatron_lite.arguments.flags.optimizer import PrecisionConfig
from megatron_lite.arguments.schedule import schedule_of, schedule_of_run
from megatron_lite.checkpoint.format import Manifest
from megatron_lite.messages import UserError, log
from megatron_lite.optim.loss_scaler import LossScale
from megatron_lite.optim.schedule import Schedule
from megatron_lite.training.guards.health import Health
from megatron_lite.training.settings import Settings
from megatron_lite.training.start import migrations
from megatron_lite.training.start.inheritance import changes_loss
from megatron_lite.training.start.resolve import Start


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
    def at_start(cls, settings: Settings, start: Start) -> "Progress":
        """The progress that a confirmed start begins with."""
        if start.resumed:
            manifest = start.resumed.manifest
            progress = cls.resumed(settings, manifest, afresh=start.resets_optimizer)
            has_other_recipe = settings.recipe.record != manifest.recipe
            if has_other_recipe or changes_loss(settings.given, manifest.flags):
                # The saved losses are then no guide to what is ordinary.
                progress.health.forget(settings.architecture.vocabulary)
        else:
            progress = cls.new(settings)
        if start.restart:
            progress.health.rollbacks = start.restart.rollbacks
        return progress

    @classmethod
    def new(cls, settings: Settings) -> "Progress":
        """The progress of a run before its first step."""
        return cls(
            schedule=schedule_of_run(settings.schedule, settings.training),
            schedule_batch_size=settings.training.global_batch_size,
            loss_scale=LossScale.initial(settings.precision.loss_scaling),
        )

    @classmethod
    def resumed(cls, settings: Settings, manifest: Manifest, afresh: bool = False) -> "Progress":
        """The progress that a checkpoint saved. With `afresh`, the schedule and scale restart."""
        training = settings.training
        saved = manifest.progress
        progress = cls.new(settings)
        progress.iteration = saved["iteration"]
        progress.consumed_samples = saved["consumed_samples"]
        if training.skip_train:
            return progress

        progress.consumed_valid_samples = saved["consumed_valid_samples"]
        progress.health = Health(**deepcopy(manifest.health))
        progress.health.on_trial = progress.iteration
        if progress.iteration in training.transitions or not progress.health.losses:
            progress.health.forget(settings.architecture.vocabulary)
        too_late = manifest.trained_on(training.iterations_to_skip)
        if too_late:
            log.warning(
                "--iterations-to-skip %d has no effect unless you roll back to it", too_late[0]
            )
        if afresh:
            return progress

        progress.schedule_samples = saved["schedule_samples"]
        if settings.precision.dynamic and saved["loss_scale"]:
            progress.loss_scale = LossScale(**saved["loss_scale"])
        if _keeps_saved_schedule(settings, manifest, progress.schedule):
            progress.schedule = Schedule(**manifest.schedule)
            progress.schedule_batch_size = saved["schedule_batch_size"]
        return progress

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


def _keeps_saved_schedule(settings: Settings, manifest: Manifest, asked: Schedule) -> bool:
    """Whether a resumed run takes its checkpoint's schedule, in place of the flags' `asked`.

    Flags that give another schedule are refused, unless one of them says which to take.
    """
    config = settings.schedule
    if config.override_scheduler:
        return migrations.counts_steps_at_final_batch_size(manifest, config, settings.training)
    saved = Schedule(**manifest.schedule)
    if saved == asked:
        return False
    if not config.use_checkpoint_scheduler:
        _require_same_schedule(saved, settings, manifest.progress["schedule_batch_size"])
    return True


def _require_same_schedule(saved: Schedule, settings: Settings, batch_size: int) -> None:
    """Refuse flags that do not give the saved schedule, which was made for that batch size."""
    training = settings.training
    run_samples = training.sample_limit or (training.train_iters or 0) * batch_size
    asked = schedule_of(settings.schedule, batch_size, run_samples)
    if asked != saved and training.batch_varies:
        asked = schedule_of_run(settings.schedule, training)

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
        raise UserError(
            f"{_describe_schedule_flag(name, settings)} is {new}, but the checkpoint's is {old}; "
            "give --override-opt_param-scheduler to take the new schedule, or "
            "--use-checkpoint-opt_param-scheduler to keep the saved one"
        )


def _describe_schedule_flag(name: str, settings: Settings) -> str:
    """Name a value of the schedule by the flag that the user gave for it, or that it follows."""
    option = "--" + name.replace("_", "-")
    name_in_steps = name.replace("samples", "iters")
    is_decay_length = name.startswith("lr_decay_") and "style" not in name
    if name != name_in_steps and name_in_steps in settings.given:
        option = f"--{name_in_steps.replace('_', '-')}, in samples,"
    elif is_decay_length and name not in settings.given:
        option += ", which by default follows --train-iters, --train-samples or --train-epochs,"
    if name.startswith("lr_warmup_") and settings.schedule.lr_warmup_fraction:
        return f"the warm-up from --lr-warmup-fraction, as {option},"
    return option
