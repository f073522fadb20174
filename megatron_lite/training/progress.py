"""Everything about a run that changes from step to step, apart from its tensors."""

from copy import deepcopy
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from megatron_lite.arguments.flags.optimizer import PrecisionConfig
from megatron_lite.arguments.schedule import schedule_of, schedule_of_run
from megatron_lite.checkpoint.format import Manifest
from megatron_lite.messages import UserError, log
from megatron_lite.optim.loss_scaler import LossScale
from megatron_lite.optim.schedule import Schedule
from megatron_lite.training.guards.health import Health
from megatron_lite.training.settings import Settings


@dataclass
class Progress:
    schedule: Schedule
    schedule_batch_size: int  # at which the schedule's flags were turned into samples
    loss_scale: LossScale
    iteration: int = 0
    consumed_samples: int = 0
    consumed_valid_samples: int = 0
    schedule_samples: int = 0  # an overflow does not advance the schedule
    health: Health = field(default_factory=Health)

    @classmethod
    def new(cls, settings: Settings) -> "Progress":
        schedule = schedule_of_run(settings.schedule, settings.training)
        size = settings.training.global_batch_size
        return cls(schedule, size, LossScale.initial(settings.precision.loss_scaling))

    @classmethod
    def resumed(cls, settings: Settings, manifest: Manifest, afresh: bool = False) -> "Progress":
        """With `afresh`, only the position in the data is kept."""
        progress, saved = cls.new(settings), manifest.progress
        progress.iteration = saved["iteration"]
        progress.consumed_samples = saved["consumed_samples"]
        if settings.training.skip_train:
            return progress
        progress.consumed_valid_samples = saved["consumed_valid_samples"]
        progress.health = Health(**deepcopy(manifest.health) | {"on_trial": progress.iteration})
        if progress.iteration in settings.training.transitions or not progress.health.losses:
            progress.health.forget(settings.architecture.vocabulary)
        if late := manifest.trained_on(settings.training.iterations_to_skip):
            log.warning("--iterations-to-skip %d has no effect unless you roll back to it", late[0])
        if afresh:
            return progress
        progress.schedule_samples = saved["schedule_samples"]
        if settings.precision.dynamic and saved["loss_scale"]:
            progress.loss_scale = LossScale(**saved["loss_scale"])
        schedule = Schedule(**manifest.schedule)
        size = saved["schedule_batch_size"]
        if settings.schedule.override_scheduler:
            # A run whose flags have not changed keeps the way in which its steps were counted.
            is_same_batch = settings.training.batch_varies and size == progress.schedule_batch_size
            if is_same_batch and schedule == _at_one_batch_size(settings, size):
                progress.schedule = schedule
        elif schedule != progress.schedule:
            if not settings.schedule.use_checkpoint_scheduler:
                _require_same(schedule, settings, size)
            progress.schedule, progress.schedule_batch_size = schedule, size
        return progress

    @property
    def rates(self) -> tuple[float, float, float]:
        """The learning rate, the weight decay, and the embeddings' learning rate."""
        schedule, samples = self.schedule, self.schedule_samples
        return schedule.rate(samples), schedule.decay(samples), schedule.embedding_rate(samples)

    def advance(self, samples: int, overflowed: bool, precision: PrecisionConfig) -> None:
        self.iteration += 1
        self.health.last_batch = self.consumed_samples
        self.consumed_samples += samples
        self.schedule_samples += 0 if overflowed else samples
        self.loss_scale = self.loss_scale.after_step(overflowed, precision.loss_scaling)

    def skip(self, samples: int) -> None:
        log.info("  passed over the batch of iteration %d", self.iteration + 1)
        self.iteration += 1
        self.consumed_samples += samples

    def state(self, precision: PrecisionConfig) -> dict[str, Any]:
        state = asdict(self)
        del state["schedule"], state["health"]  # they have their own places in the manifest
        return state if precision.dynamic else state | {"loss_scale": None}


def _at_one_batch_size(settings: Settings, batch_size: int) -> Schedule:
    """The schedule of the flags, if each of their steps has this many samples."""
    training = settings.training
    run_samples = training.sample_limit or (training.train_iters or 0) * batch_size
    return schedule_of(settings.schedule, batch_size, run_samples)


def _require_same(saved: Schedule, settings: Settings, batch_size: int) -> None:
    """Refuse flags that do not give the saved schedule, which was made for that batch size."""
    training = settings.training
    asked = _at_one_batch_size(settings, batch_size)
    if asked != saved and training.batch_varies:
        asked = schedule_of_run(settings.schedule, training)
    is_in_steps = not training.sample_limit and not training.batch_varies
    for name in (item.name for item in fields(Schedule)):
        old, new = getattr(saved, name), getattr(asked, name)
        if old == new:
            continue
        if name.endswith("_samples") and is_in_steps:
            name = name.replace("samples", "iters")
            old, new = f"{old / batch_size:.12g}", f"{new / batch_size:.12g}"
        option = "--" + name.replace("_", "-")
        in_steps = name.replace("samples", "iters")
        if name != in_steps and in_steps in settings.given:
            option = f"--{in_steps.replace('_', '-')}, in samples,"
        elif name.startswith("lr_decay_") and "style" not in name and name not in settings.given:
            option += ", which by default follows --train-iters, --train-samples or --train-epochs,"
        if name.startswith("lr_warmup_") and settings.schedule.lr_warmup_fraction:
            option = f"the warm-up from --lr-warmup-fraction, as {option},"
        raise UserError(
            f"{option} is {new}, but the checkpoint's is {old}; give "
            "--override-opt_param-scheduler to take the new schedule, or "
            "--use-checkpoint-opt_param-scheduler to keep the saved one"
        )
