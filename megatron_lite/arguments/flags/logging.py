"""What a run reports."""

from dataclasses import dataclass
from pathlib import Path

from megatron_lite.arguments.flag import flag
from megatron_lite.messages import UserError

UNSET = {"": None}  # as Megatron takes an empty value


@dataclass(frozen=True, kw_only=True)
class LogConfig:
    """Logging and profiling."""

    log_interval: int = flag(100, "steps between log lines", at_least=1)
    log_throughput: bool = flag(False, "log TFLOP/s, tokens per second and utilisation")
    log_params_norm: bool = flag(False, "log the norm of the weights")
    tensorboard_dir: Path | None = flag(None, "folder for TensorBoard's events", off=UNSET)
    tensorboard_log_interval: int = flag(1, "steps between its points", at_least=1)
    log_timers_to_tensorboard: bool = flag(False, "add the time of a step")
    log_memory_to_tensorboard: bool = flag(False, "add the memory in use")
    log_validation_ppl_to_tensorboard: bool = flag(False, "add validation perplexity")
    log_world_size_to_tensorboard: bool = flag(False, "add the number of ranks")
    log_loss_scale_to_tensorboard: bool = flag(
        True,
        "leave out the loss scale",
        names=("--no-log-loss-scale-to-tensorboard", "--disable-log-loss-scale-to-tensorboard"),
    )
    wandb_project: str | None = flag(
        None, "send the same figures to this Weights & Biases project", off=UNSET
    )
    wandb_exp_name: str | None = flag(None, "the run's name there", off=UNSET)
    wandb_entity: str | None = flag(None, "the user or team that owns the project", off=UNSET)
    wandb_save_dir: Path | None = flag(
        None,
        "where the client makes its wandb folder; by default --save, or the working folder",
        off=UNSET,
    )
    profile: bool = flag(False, "write a trace to --tensorboard-dir, or else the working folder")
    profile_step_start: int = flag(10, "steps before the trace starts")
    profile_step_end: int = flag(12, "the last step that is traced", at_least=1)
    profile_ranks: tuple[int, ...] = flag((0,), "the ranks that are traced")

    def __post_init__(self) -> None:
        if self.profile and self.profile_step_end <= self.profile_step_start:
            raise UserError(
                f"--profile-step-end {self.profile_step_end} must be above "
                f"--profile-step-start {self.profile_step_start}"
            )
