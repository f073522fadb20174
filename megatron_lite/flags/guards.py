"""Checks on a run's health."""

from dataclasses import dataclass

from megatron_lite.flags.flag import flag


@dataclass(frozen=True, kw_only=True)
class GuardConfig:
    """Guards."""

    check_for_spiky_loss: bool = flag(False, "report a loss 1.25 times the recent median")
    check_for_large_grads: bool = flag(False, "report a gradient norm 10 times the recent median")
    rollback_on_spike: bool = flag(
        False, "pass over a batch whose loss spikes; if the weights are harmed, roll back first"
    )
    max_rollbacks: int = flag(10, "how often a run may do either, before it stops", at_least=0)
    rerun_mode: str = flag(
        "disabled",
        "repeat a suspect step, to tell a bad device from bad data",
        choices=("disabled", "validate_results"),
    )
    check_weight_hash_across_dp_replicas_interval: int | None = flag(
        None, "steps between checks that data ranks hold the same weights", at_least=1
    )
    log_straggler: bool = flag(False, "name the slowest ranks at each log line")
    straggler_minmax_count: int = flag(1, "how many of them", at_least=1)

    @property
    def look_before_update(self) -> bool:
        """Then the host waits for each step's loss."""
        return self.rollback_on_spike or self.rerun_mode != "disabled"
