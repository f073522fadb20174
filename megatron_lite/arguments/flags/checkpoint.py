"""What keeps a long run safe: saving and loading, stopping early, and checks on its health."""

import math
import signal
from dataclasses import dataclass
from pathlib import Path

from megatron_lite.arguments.flag import flag, spell
from megatron_lite.messages import log

CATCHABLE_SIGNALS = [s.name for s in signal.Signals if s.name not in ("SIGKILL", "SIGSTOP")]
CLOCK_MINUTES = 10
NEED_SAVE = ("save_interval", "async_save", "keep_last_checkpoints", "save_retain_interval")


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    """Saving and loading."""

    save: Path | None = flag(
        None, "folder for checkpoints; without it, the weights alone go to a new folder weights_*"
    )
    no_save: bool = flag(False, "keep no weights, in a run that has no --save")
    save_interval: int | None = flag(
        None,
        "steps between saves; a run also saves when it ends",
        names=("--save-interval", "--persistent-save-interval"),
        at_least=1,
    )
    save_interval_in_mins: float | None = flag(
        None,
        f"minutes between saves, of which only the newest stays; by default {CLOCK_MINUTES} or "
        "more, unless --save-interval is given",
        above=0,
    )
    async_save: bool = flag(False, "write checkpoints in the background")
    keep_last_checkpoints: int | None = flag(None, "delete all but this many newest", at_least=1)
    save_retain_interval: int | None = flag(
        None,
        "save and keep each multiple of this step; alone, it keeps only those and the newest",
        at_least=1,
    )
    no_save_optim: bool = flag(False, "save no Adam moments")
    load: Path | None = flag(None, "folder to resume from; an empty one, or --save, begins a run")
    ckpt_step: int | None = flag(None, "roll back, once, to this step")
    no_load_optim: bool = flag(False, "resume, once, with the optimizer and the schedule afresh")
    no_inherit: tuple[str, ...] = flag(
        (), "flags, as in eod-mask-loss, that take their default and not the checkpoint's value"
    )
    finetune: bool = flag(False, "start a new run from the weights in --load")
    pretrained_checkpoint: Path | None = flag(
        None, "start a new run from the weights in this folder while --load holds no checkpoint"
    )
    use_checkpoint_args: bool = flag(
        False, "a new run also takes the sequence length and the tokenizer from its checkpoint"
    )
    exit_on_missing_checkpoint: bool = flag(False, "fail if there is no checkpoint to load")

    def __post_init__(self) -> None:
        for name in () if self.save else NEED_SAVE:
            if value := getattr(self, name):
                log.warning("%s has no effect without --save", spell(type(self), name, value))
        if self.save and self.no_save:
            log.warning("--no-save has no effect with --save")

    @property
    def saves_optimizer(self) -> bool:
        return bool(self.save) and not self.no_save_optim

    @property
    def checkpoints_kept(self) -> float:
        """How many of the newest stay, besides milestones."""
        if self.keep_last_checkpoints:
            return self.keep_last_checkpoints
        return 1 if self.save_retain_interval else math.inf


@dataclass(frozen=True, kw_only=True)
class ExitConfig:
    """Stopping early.

    Each stop finishes the step and saves. One that a flag asks for exits with status 0.
    """

    exit_interval: int | None = flag(
        None, "stop at each multiple of this step", at_least=1, off={"0": None}
    )
    exit_duration_in_mins: float | None = flag(
        None, "stop this long after the start", above=0, off={"0": None}
    )
    exit_signal_handler: bool = flag(False, "stop, with status 0, when a rank gets --exit-signal")
    exit_signal: str = flag(
        "SIGTERM", "the signal of --exit-signal-handler", choices=CATCHABLE_SIGNALS
    )
    save_on_signal: bool = flag(True, "let SIGTERM, SIGHUP and the like end the run with no save")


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
