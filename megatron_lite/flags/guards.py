"""Checks on a run's health."""

from dataclasses import dataclass

from megatron_lite.flags.flag import flag


@dataclass(frozen=True, kw_only=True)
class GuardConfig:
    """Guards."""

    check_for_spiky_loss: bool = flag(False, "report a loss 1.25 times the recent median")
    check_for_large_grads: bool = flag(False, "report a gradient norm 10 times the recent median")
    check_weight_hash_across_dp_replicas_interval: int | None = flag(
        None, "steps between checks that data ranks hold the same weights", at_least=1
    )
    log_straggler: bool = flag(False, "name the slowest ranks at each log line")
    straggler_minmax_count: int = flag(1, "how many of them", at_least=1)
