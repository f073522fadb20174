"""What keeps a long run safe: saving and loading, stopping early, and checks on its health."""

import signal
from dataclasses import dataclass
from pathlib import Path

from megatron_lite.flags.flag import flag, spell
from megatron_lite.messages import log

CATCHABLE_SIGNALS = [s.name for s in signal.Signals if s.name not in ("SIGKILL", "SIGSTOP")]
NEED_SAVE = ("save_interval", "async_save", "keep_last_checkpoints", "save_retain_interval")


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    """Saving and loading."""

    save: Path | None = flag(None, "folder for checkpoints")
    save_interval: int | None = flag(
        None,
        "steps between saves; a run also saves when it ends",
        names=("--save-interval", "--persistent-save-interval"),
        at_least=1,
    )
    async_save: bool = flag(False, "write checkpoints in the background")
    keep_last_checkpoints: int | None = flag(None, "delete all but this many newest", at_least=1)
    save_retain_interval: int | None = flag(
        None,
        "save and keep each multiple of this step; alone, it keeps only those and the newest",
        at_least=1,
    )
    no_save_optim: bool = flag(False, "save no Adam moments")
    load: Path | None = flag(None, "folder to resume from; with no checkpoint there, a new run")
    ckpt_step: int | None = flag(None, "roll back, once, to this step")
    no_load_optim: bool = flag(False, "resume with Adam and the schedule afresh")
    finetune: bool = flag(False, "start a new run from the weights in --load")
    pretrained_checkpoint: Path | None = flag(
        None, "start a new run from the weights in this folder while --load holds no checkpoint"
    )
    use_checkpoint_args: bool = flag(
        False, "take the architecture and tokenizer from the checkpoint, where flags are silent"
    )
    exit_on_missing_checkpoint: bool = flag(False, "fail if there is no checkpoint to load")

    def __post_init__(self) -> None:
        for name in () if self.save else NEED_SAVE:
            if value := getattr(self, name):
                log.warning("%s has no effect without --save", spell(type(self), name, value))

    @property
    def takes_model(self) -> bool:
        """Whether a checkpoint gives the architecture, where the flags are silent."""
        return bool(self.use_checkpoint_args or self.finetune or self.pretrained_checkpoint)


@dataclass(frozen=True, kw_only=True)
class ExitConfig:
    """Stopping early.

    Each of these finishes the step, saves, and exits with status 0.
    """

    exit_interval: int | None = flag(
        None, "stop at each multiple of this step", at_least=1, off={"0": None}
    )
    exit_duration_in_mins: float | None = flag(
        None, "stop this long after the start", above=0, off={"0": None}
    )
    exit_signal_handler: bool = flag(False, "stop when any rank gets --exit-signal")
    exit_signal: str = flag("SIGTERM", "that signal", choices=CATCHABLE_SIGNALS)


@dataclass(frozen=True, kw_only=True)
class GuardConfig:
    """Guards."""

    check_for_spiky_loss: bool = flag(False, "report a loss 1.25 times the recent median")
    check_for_large_grads: bool = flag(False, "report a gradient norm 10 times the recent median")
    rollback_on_spike: bool = flag(
        False, "pass over a batch whose loss spikes; if the weights are harmed, roll back first"
    )
    max_rollbacks: int = flag(10, "how often a run may do either, before it stops")
    rerun_mode: str = flag(
        "disabled",
        "repeat a suspect step, to tell a bad device from bad data",
        choices=("disabled", "validate_results"),
    )
    check_weight_hash_across_dp_replicas_interval: int | None = flag(
        None,
        "steps between checks that data and tensor ranks hold equal copies of the weights",
        at_least=1,
    )
    log_straggler: bool = flag(False, "name the slowest ranks at each log line")
    straggler_minmax_count: int = flag(1, "how many of them", at_least=1)

    @property
    def look_before_update(self) -> bool:
        """Whether a guard must see each step's loss before the weights change."""
        return self.rollback_on_spike or self.rerun_mode != "disabled"
