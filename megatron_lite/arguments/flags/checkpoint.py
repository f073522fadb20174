"""The flags that keep a long run safe: checkpoints, stopping early, and guards on its health."""

import math
import signal
from dataclasses import dataclass

from megatron_lite.arguments.flag import flag, on_by_default, spell
from megatron_lite.messages import log
from megatron_lite.storage import AnyPath

CATCHABLE_SIGNALS = [sig.name for sig in signal.Signals if sig.name not in ("SIGKILL", "SIGSTOP")]

# The least time between saves, in a run that gives no interval of its own.
CLOCK_MINUTES = 10

FLAGS_THAT_NEED_SAVE = (
    "save_interval",
    "async_save",
    "keep_last_checkpoints",
    "save_retain_interval",
)


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    """Saving and loading checkpoints."""

    save: AnyPath | None = flag(
        None,
        "folder or URL to save checkpoints in; without it, only the weights are kept, in a new "
        "folder weights_*",
    )
    no_save: bool = flag(False, "in a run without --save, do not keep the weights either")
    save_interval: int | None = flag(
        None,
        "steps between checkpoints; a run also saves when it ends",
        names=("--save-interval", "--persistent-save-interval"),
        at_least=1,
        off={"0": None},
    )
    save_interval_in_mins: float | None = flag(
        None,
        "minutes between temporary checkpoints, each of which the next checkpoint replaces; by "
        f"default {CLOCK_MINUTES} or more, unless --save-interval is given",
        above=0,
    )
    async_save: bool = flag(False, "write checkpoints in the background, while training goes on")
    keep_last_checkpoints: int | None = flag(
        None,
        "keep this many of the newest checkpoints, and delete older ones, except those of "
        "--save-retain-interval",
        at_least=1,
    )
    save_retain_interval: int | None = flag(
        None,
        "save at each multiple of this many steps, and never delete those checkpoints; without "
        "--keep-last-checkpoints, only they and the newest are kept",
        at_least=1,
    )
    no_save_optim: bool = flag(
        False, "leave the optimizer's state, such as Adam's moments, out of checkpoints"
    )
    load: AnyPath | None = flag(
        None,
        "folder of checkpoints to resume from; a new run begins if it is empty, or is --save and "
        "holds no checkpoint yet",
    )
    ckpt_step: int | None = flag(
        None,
        "load the checkpoint of this step, and not the newest; it acts once, so the same command "
        "then resumes from the newest",
    )
    no_load_optim: bool = flag(
        False,
        "resume with a fresh optimizer and learning-rate schedule; it acts once, so the same "
        "command then resumes with them",
    )
    no_inherit: tuple[str, ...] = flag(
        (),
        "names of flags, as in eod-mask-loss, that take their default on resuming, and not the "
        "checkpoint's value",
    )
    finetune: bool = flag(False, "start a new run, at step 0, from the weights in --load")
    pretrained_checkpoint: AnyPath | None = flag(
        None, "start a new run from the weights in this folder, while --load holds no checkpoint"
    )
    use_checkpoint_args: bool = flag(
        False,
        "a new run also takes the sequence length and the tokenizer from the checkpoint that it "
        "starts from",
    )
    exit_on_missing_checkpoint: bool = flag(
        False, "fail if there is no checkpoint to load, in place of starting a new run"
    )

    def __post_init__(self) -> None:
        if self.save:
            if self.no_save:
                log.warning("--no-save has no effect with --save")
            return
        for name in FLAGS_THAT_NEED_SAVE:
            value = getattr(self, name)
            if value:
                log.warning("%s has no effect without --save", spell(self, name, value))

    @property
    def saves_optimizer(self) -> bool:
        """Whether the run writes checkpoints that hold the optimizer's state."""
        return bool(self.save) and not self.no_save_optim

    @property
    def checkpoints_kept(self) -> float:
        """How many of the newest checkpoints are kept, besides those of --save-retain-interval."""
        if self.keep_last_checkpoints:
            return self.keep_last_checkpoints
        if self.save_retain_interval:
            return 1
        return math.inf


@dataclass(frozen=True, kw_only=True)
class ExitConfig:
    """Stopping a run early.

    Each stop finishes the step and saves. One that a flag asks for exits with status 0.
    """

    exit_interval: int | None = flag(
        None, "save and exit at each multiple of this many steps", at_least=1, off={"0": None}
    )
    exit_duration_in_mins: float | None = flag(
        None, "save and exit this many minutes after the process starts", above=0, off={"0": None}
    )
    exit_signal_handler: bool = flag(
        False, "save and exit with status 0 when any rank receives --exit-signal"
    )
    exit_signal: str = flag(
        "SIGTERM", "the signal that --exit-signal-handler waits for", choices=CATCHABLE_SIGNALS
    )
    save_on_signal: bool = on_by_default(
        "save a checkpoint before SIGTERM, SIGHUP or a similar signal ends the run"
    )


@dataclass(frozen=True, kw_only=True)
class GuardConfig:
    """Guards against loss spikes, faulty devices and slow ranks."""

    check_for_spiky_loss: bool = flag(
        False, "report a step whose loss is over --spiky-loss-factor times the recent median"
    )
    spiky_loss_factor: float = flag(
        1.25, "multiple of the recent median loss that --check-for-spiky-loss reports", at_least=1
    )
    check_for_large_grads: bool = flag(
        False, "report a step whose gradient norm is over 10 times the recent median"
    )
    rollback_on_spike: bool = flag(
        False,
        "skip a batch whose loss spikes; if the weights are already harmed, first roll back to a "
        "checkpoint",
    )
    max_rollbacks: int = flag(
        10,
        "how often --rollback-on-spike may skip or roll back, before the run stops with an error",
    )
    rerun_mode: str = flag(
        "disabled",
        "validate_results repeats a suspect step, to tell a faulty device from bad data",
        choices=("disabled", "validate_results"),
    )
    check_weight_hash_across_dp_replicas_interval: int | None = flag(
        None,
        "steps between checks that data- and tensor-parallel ranks hold equal copies of the "
        "weights that they replicate",
        at_least=1,
    )
    log_straggler: bool = flag(False, "name the slowest ranks at each log line")
    straggler_minmax_count: int = flag(
        1, "how many of the slowest ranks --log-straggler names", at_least=1
    )

    @property
    def look_before_update(self) -> bool:
        """Whether a guard must see each step's loss before the weights change."""
        return self.rollback_on_spike or self.rerun_mode != "disabled"
