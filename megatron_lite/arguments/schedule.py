"""Translating the flags of the learning rate and the weight decay into a `Schedule`.

The flags may count steps or samples. A schedule counts only samples.
"""

from dataclasses import replace

from megatron_lite.arguments.flags.optimizer import ScheduleConfig
from megatron_lite.arguments.flags.run import TrainingConfig
from megatron_lite.messages import UserError
from megatron_lite.optim.schedule import Schedule


def schedule_of_run(config: ScheduleConfig, training: TrainingConfig) -> Schedule:
    """Build a run's schedule. Its `-iters` flags count steps, even if the batch size varies."""
    if not training.batch_varies:
        return schedule_of(config, training.global_batch_size, training.planned_samples)
    run_samples = training.sample_limit
    if config.max_steps:
        run_samples = int(training.samples_after(config.max_steps))
        config = _decaying_until(config, config.max_steps)
    elif not run_samples:
        _, run_samples = training.end()
    return schedule_of(_in_samples(config, training), training.global_batch_size, run_samples)


def schedule_of(config: ScheduleConfig, batch_size: int, run_samples: int) -> Schedule:
    """Build the schedule of a run of `run_samples` samples, with `batch_size` in every step."""
    if config.max_steps:
        run_samples = config.max_steps * batch_size
        config = _decaying_until(config, config.max_steps)
    decay = _length(config.lr_decay_samples, config.lr_decay_iters, batch_size)
    if not decay:
        decay = run_samples

    warmup: float = _length(config.lr_warmup_samples, config.lr_warmup_iters, batch_size)
    lr_decays = config.lr_decay_style != "constant"
    if lr_decays and warmup > decay > 0:
        raise UserError(
            f"the warm-up lasts {warmup} samples, but the decay ends after {decay}; "
            "lower --lr-warmup-iters or raise --lr-decay-iters (or their -samples forms)"
        )
    if not warmup:
        warmup = config.lr_warmup_fraction * decay

    wsd_decay = 0
    if config.lr_decay_style == "WSD":
        wsd_decay = _length(config.lr_wsd_decay_samples, config.lr_wsd_decay_iters, batch_size)

    min_lr = min(config.min_lr, config.lr)
    weight_decay_varies = config.weight_decay_incr_style != "constant"
    return Schedule(
        lr=config.lr,
        min_lr=min_lr,
        lr_decay_style=config.lr_decay_style,
        lr_decay_samples=decay if lr_decays else 0,
        lr_warmup_samples=warmup,
        lr_warmup_init=min(config.lr_warmup_init, config.lr),
        lr_wsd_decay_style=config.lr_wsd_decay_style,
        lr_wsd_decay_samples=wsd_decay,
        decoupled_lr=_or_default(config.decoupled_lr, config.lr),
        decoupled_min_lr=_or_default(config.decoupled_min_lr, min_lr),
        weight_decay=_or_default(config.start_weight_decay, config.weight_decay),
        end_weight_decay=_or_default(config.end_weight_decay, config.weight_decay),
        weight_decay_incr_style=config.weight_decay_incr_style,
        train_samples=run_samples if weight_decay_varies else 0,
    )


def _decaying_until(config: ScheduleConfig, max_steps: int) -> ScheduleConfig:
    """Rewrite --max-steps as the end of the decay, and as WSD's length if no flag gives that."""
    if not config.has_wsd_length:
        config = replace(config, lr_wsd_decay_iters=max_steps)
    return replace(config, max_steps=None, lr_decay_iters=max_steps)


def _length(samples: int | None, steps: int | None, batch_size: int) -> int:
    """The samples in a phase, from its `-samples` flag or its `-iters` flag; 0 with neither."""
    if samples:
        return samples
    if steps:
        return steps * batch_size
    return 0


def _in_samples(config: ScheduleConfig, training: TrainingConfig) -> ScheduleConfig:
    """Rewrite a schedule's `-iters` flags as `-samples` flags, for a batch size that varies."""

    def samples_after(steps: int) -> int:
        return int(training.samples_after(steps))

    # Where the decay's end is not given, it is the run's, in the unit that the run is given in.
    decay = config.lr_decay_samples or training.sample_limit
    if decay and not config.lr_decay_iters:
        decay_steps = training.steps_within(decay)
    else:
        decay_steps = config.lr_decay_iters or training.train_iters or 0
        decay = samples_after(decay_steps)
        if decay:
            # The warm-up's fraction is one of the steps, and must become one of the samples.
            warmup = training.samples_after(config.lr_warmup_fraction * decay_steps)
            config = replace(config, lr_warmup_fraction=warmup / decay)
    config = replace(config, lr_decay_iters=None, lr_decay_samples=decay)

    if config.lr_warmup_iters:
        warmup = samples_after(config.lr_warmup_iters)
        config = replace(config, lr_warmup_iters=0, lr_warmup_samples=warmup)
    if config.lr_wsd_decay_iters:
        # WSD's last phase is counted back from the end of the decay.
        wsd_decay = decay - samples_after(decay_steps - config.lr_wsd_decay_iters)
        config = replace(config, lr_wsd_decay_iters=None, lr_wsd_decay_samples=wsd_decay)
    return config


def _or_default(given: float | None, default: float) -> float:
    return default if given is None else given
