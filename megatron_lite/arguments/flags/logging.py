"""The flags for what a run reports: its log, TensorBoard, Weights & Biases and profiler traces."""

from dataclasses import dataclass

from megatron_lite.arguments.flag import flag, on_by_default
from megatron_lite.messages import UserError
from megatron_lite.storage import AnyPath

# For these flags, Megatron takes an empty value as if the flag were not given.
EMPTY_IS_UNSET = {"": None}


@dataclass(frozen=True, kw_only=True)
class LogConfig:
    """Logging and profiling."""

    log_interval: int = flag(100, "steps between log lines", at_least=1)
    log_throughput: bool = flag(
        False, "log TFLOP/s per device, tokens per second and model FLOPs utilisation (MFU)"
    )
    log_params_norm: bool = flag(False, "log the L2 norm of the weights")
    log_layers: bool = flag(
        False,
        "at each log line, add every layer's activations, gradient, weights, update size and "
        "largest attention logit to metrics.jsonl and to the charts",
    )
    tensorboard_dir: AnyPath | None = flag(
        None, "write TensorBoard's event files to this folder", off=EMPTY_IS_UNSET
    )
    tensorboard_log_interval: int = flag(1, "steps between points in TensorBoard", at_least=1)
    log_timers_to_tensorboard: bool = flag(False, "write the time of a step to TensorBoard")
    log_memory_to_tensorboard: bool = flag(False, "write the memory in use to TensorBoard")
    log_validation_ppl_to_tensorboard: bool = flag(
        False, "write the validation perplexity to TensorBoard"
    )
    log_world_size_to_tensorboard: bool = flag(False, "write the number of ranks to TensorBoard")
    log_loss_scale_to_tensorboard: bool = on_by_default(
        "write the loss scale to TensorBoard",
        names=("--no-log-loss-scale-to-tensorboard", "--disable-log-loss-scale-to-tensorboard"),
    )
    wandb_project: str | None = flag(
        None, "send the run's metrics to this Weights & Biases project", off=EMPTY_IS_UNSET
    )
    wandb_exp_name: str | None = flag(
        None, "name of the run in Weights & Biases", off=EMPTY_IS_UNSET
    )
    wandb_run_id: str | None = flag(
        None,
        "id of the run in Weights & Biases, which each later start with this id continues; by "
        "default each start is a run of its own",
        off=EMPTY_IS_UNSET,
    )
    wandb_entity: str | None = flag(
        None, "the user or team that owns the Weights & Biases project", off=EMPTY_IS_UNSET
    )
    wandb_save_dir: AnyPath | None = flag(
        None,
        "where the Weights & Biases client makes its wandb folder; by default --save, or else the "
        "working folder",
        off=EMPTY_IS_UNSET,
    )
    profile: bool = flag(
        False, "write a PyTorch profiler trace to --tensorboard-dir, or else the working folder"
    )
    profile_step_start: int = flag(10, "steps that finish before --profile starts its trace")
    profile_step_end: int = flag(12, "the last step that --profile traces", at_least=1)
    profile_ranks: tuple[int, ...] = flag((0,), "the ranks that --profile traces")

    def __post_init__(self) -> None:
        if self.profile and self.profile_step_end <= self.profile_step_start:
            raise UserError(
                f"--profile-step-end {self.profile_step_end} must be above "
                f"--profile-step-start {self.profile_step_start}"
            )
