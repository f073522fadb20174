"""`learning_rate_schedule`: the warmup and decay of `pretrain_gpt.py`, as a function."""

from collections.abc import Callable

from megatron_lite.arguments.flags.optimizer import ScheduleConfig
from megatron_lite.arguments.parser import section_from_keywords
from megatron_lite.arguments.schedule import schedule_of
from megatron_lite.messages import require


def learning_rate_schedule(
    *,
    train_iters: int,
    lr: float,
    min_lr: float = 0.0,
    lr_decay_style: str = "linear",
    lr_warmup_iters: int = 0,
    lr_wsd_decay_iters: int | None = None,
) -> Callable[[int], float]:
    """Return the function from the number of finished steps to the next step's learning rate."""
    is_count = hasattr(train_iters, "__float__") and train_iters >= 1
    require(is_count, "train_iters", train_iters, "at least 1")
    config = section_from_keywords(
        ScheduleConfig,
        lr=lr,
        min_lr=min_lr,
        lr_decay_style=lr_decay_style,
        lr_warmup_iters=lr_warmup_iters,
        lr_wsd_decay_iters=lr_wsd_decay_iters,
    )
    # A schedule counts samples, which with a batch of one are steps.
    return schedule_of(config, batch_size=1, run_samples=train_iters).rate
