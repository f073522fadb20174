"""From the flags of the learning rate to a schedule, which counts samples."""

from dataclasses import replace

from megatron_lite.arguments.flags.optimizer import ScheduleConfig
from megatron_lite.arguments.flags.run import TrainingConfig
from megatron_lite.messages import UserError
from megatron_lite.optim.schedule import Schedule


def schedule_of_run(config: ScheduleConfig, training: TrainingConfig) -> Schedule:
    """The schedule of a run. Its `-iters` flags count steps, however the batch grows."""
    if not training.batch_varies:
        return schedule_of(config, training.global_batch_size, training.planned_samples)
    run_samples = training.sample_limit or training.end()[1]
    return schedule_of(_in_samples(config, training), training.global_batch_size, run_samples)


def schedule_of(config: ScheduleConfig, batch_size: int, run_samples: int) -> Schedule:
    def samples(iterations: int | None, given: int | None) -> int:
        return given or (iterations or 0) * batch_size

    style = config.lr_decay_style
    decay = samples(config.lr_decay_iters, config.lr_decay_samples) or run_samples
    warmup = samples(config.lr_warmup_iters, config.lr_warmup_samples)
    last_part = samples(config.lr_wsd_decay_iters, config.lr_wsd_decay_samples)
    if style != "constant" and warmup > decay > 0:
        raise UserError(
            f"the warm-up lasts {warmup} samples, but the decay ends after {decay}; "
            "lower --lr-warmup-iters or raise --lr-decay-iters (or their -samples forms)"
        )
    moves = config.weight_decay_incr_style != "constant"
    return Schedule(
        lr=config.lr,
        min_lr=min(config.min_lr, config.lr),
        lr_decay_style=style,
        lr_decay_samples=decay if style != "constant" else 0,
        lr_warmup_samples=warmup or config.lr_warmup_fraction * decay,
        lr_warmup_init=min(config.lr_warmup_init, config.lr),
        lr_wsd_decay_style=config.lr_wsd_decay_style,
        lr_wsd_decay_samples=last_part if style == "WSD" else 0,
        decoupled_lr=_or(config.decoupled_lr, config.lr),
        decoupled_min_lr=_or(config.decoupled_min_lr, min(config.min_lr, config.lr)),
        weight_decay=_or(config.start_weight_decay, config.weight_decay),
        end_weight_decay=_or(config.end_weight_decay, config.weight_decay),
        weight_decay_incr_style=config.weight_decay_incr_style,
        train_samples=run_samples if moves else 0,
    )


def _in_samples(config: ScheduleConfig, training: TrainingConfig) -> ScheduleConfig:
    """The same schedule, with each count of steps turned into the samples of those steps."""

    def samples(steps: int) -> int:
        return int(training.samples_after(steps))

    if config.lr_decay_iters or not (config.lr_decay_samples or training.sample_limit):
        decay_steps = config.lr_decay_iters or training.train_iters or 0
        decay = samples(decay_steps)
        if decay:
            warmup = training.samples_after(config.lr_warmup_fraction * decay_steps)
            config = replace(config, lr_warmup_fraction=warmup / decay)
    else:
        decay = config.lr_decay_samples or training.sample_limit
        decay_steps = training.steps_within(decay)
    config = replace(config, lr_decay_iters=None, lr_decay_samples=decay)
    if config.lr_warmup_iters:
        warmup = samples(config.lr_warmup_iters)
        config = replace(config, lr_warmup_iters=0, lr_warmup_samples=warmup)
    if config.lr_wsd_decay_iters:
        last_part = decay - samples(decay_steps - config.lr_wsd_decay_iters)
        config = replace(config, lr_wsd_decay_iters=None, lr_wsd_decay_samples=last_part)
    return config


def _or(given: float | None, default: float) -> float:
    return default if given is None else given
