"""The flags of the optimizer, of mixed precision, and of the learning-rate schedule."""

from dataclasses import dataclass, field

from megatron_lite import limits
from megatron_lite.arguments.flag import (
    FLOAT32,
    REQUIRED,
    at_most_one,
    flag,
    on_by_default,
    require_order,
)
from megatron_lite.config.optimizer import LossScaling, MuonOptions, RuleOptions
from megatron_lite.messages import UserError

MOMENT_DTYPES = ("fp32", "bf16", "fp16", "fp8")
GIVE_ALL_GLOBS_AT_ONCE = "give it once, with all of its globs"


@dataclass(frozen=True, kw_only=True)
class MuonConfig:
    """The Muon optimizer.

    Muon orthogonalises each matrix's momentum by Newton-Schulz iterations, and steps along that.
    Jordan et al., "Muon: An optimizer for hidden layers in neural networks" (2024).
    """

    muon_momentum: float = flag(0.9, "decay rate of Muon's momentum", below=1)
    muon_use_nesterov: bool = flag(
        False, "use Nesterov momentum in Muon", names=("--muon-use-nesterov", "--muon-nesterov")
    )
    muon_num_ns_steps: int = flag(
        5, "Newton-Schulz iterations that orthogonalise a Muon update", at_least=1, at_most=100
    )
    muon_scale_mode: str = flag(
        "spectral",
        "what Muon multiplies the update of an out x in matrix by: spectral is sqrt(max(out, in)), "
        "shape_scaling is sqrt(max(1, out / in)), and unit_rms_norm is sqrt(out / in); "
        "--use-mup needs it to be given",
        choices=("spectral", "shape_scaling", "unit_rms_norm"),
    )
    muon_extra_scale_factor: float = flag(
        1.0, "multiplies every Muon update, on top of --muon-scale-mode", **FLOAT32
    )
    muon_split_qkv: bool = on_by_default(
        "orthogonalise the Q, K and V projections separately",
        instead="Muon takes the fused QKV weight as one matrix",
        names=("--muon-no-split-qkv",),
    )
    muon_tp_mode: str = flag(
        "duplicated",
        "Muon under tensor parallelism: blockwise orthogonalises each rank's shard by itself; "
        "the others all orthogonalise the unsharded matrix",
        choices=("blockwise", "duplicated", "distributed", "auto", "layer_sharded"),
    )
    muon_fp32_matmul_prec: str = flag(
        "medium",
        "precision of Muon's Newton-Schulz matmuls: low and medium are bf16, where the device is "
        "fast at it; high is fp32 (TF32 on GPUs)",
        choices=("low", "medium", "high"),
    )
    moe_router_skip_muon: bool = flag(False, "train the MoE routers with AdamW, and not with Muon")

    @property
    def options(self) -> MuonOptions:
        """These flags as the plain options that the Muon update rule takes."""
        return MuonOptions(
            momentum=self.muon_momentum,
            nesterov=self.muon_use_nesterov,
            newton_schulz_steps=self.muon_num_ns_steps,
            scale_mode=self.muon_scale_mode,
            extra_scale_factor=self.muon_extra_scale_factor,
            split_qkv=self.muon_split_qkv,
            by_shard=self.muon_tp_mode == "blockwise",
            iterates_in_fp32=self.muon_fp32_matmul_prec == "high",
            skips_routers=self.moe_router_skip_muon,
        )


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    """The optimizer, and the parameters that it trains."""

    optimizer: str = flag(
        "adam",
        "adam is AdamW; muon is Muon for the hidden matrices and AdamW for the rest; dist_muon is "
        "muon with --use-distributed-optimizer",
        choices=("adam", "muon", "dist_muon"),
    )
    adam_beta1: float = flag(0.9, "decay rate of Adam's first moment", below=1)
    adam_beta2: float = flag(0.999, "decay rate of Adam's second moment", below=1)
    adam_eps: float = flag(1e-8, "epsilon in the denominator of Adam's update", above=0, **FLOAT32)
    clip_grad: float = flag(1.0, "clip the global gradient norm to this; 0 turns clipping off")
    adam_impl: str = flag(
        "torch", "whose fused AdamW kernel updates the weights", choices=("torch", "apex")
    )
    freeze: tuple[str, ...] = flag(
        (),
        "do not train the parameters whose names match these globs",
        once=GIVE_ALL_GLOBS_AT_ONCE,
    )
    lr_scale: tuple[str, ...] = flag(
        (),
        "GLOB=FACTOR ...: scale the learning rate of the parameters whose names match each glob",
        once=GIVE_ALL_GLOBS_AT_ONCE,
    )
    embedding_weight_decay: bool = on_by_default("apply weight decay to the embeddings")
    apply_wd_to_qk_layernorm: bool = flag(
        False, "apply weight decay to the norms of attention's queries and keys"
    )
    use_precision_aware_optimizer: bool = flag(
        False, "store Adam's moments in --exp-avg-dtype and --exp-avg-sq-dtype"
    )
    exp_avg_dtype: str = flag(
        "fp32",
        "dtype of Adam's first moment, with --use-precision-aware-optimizer; fp16 and fp8 are "
        "stored as fp32",
        choices=MOMENT_DTYPES,
    )
    exp_avg_sq_dtype: str = flag(
        "fp32",
        "dtype of Adam's second moment, with --use-precision-aware-optimizer; fp16 and fp8 are "
        "stored as fp32",
        choices=MOMENT_DTYPES,
    )

    # These are not flags of this section.
    width: float = 1.0  # muP's width multiplier: the hidden size over the base model's
    muon: MuonConfig = field(default_factory=MuonConfig)

    @property
    def rule(self) -> RuleOptions:
        """These flags as the plain options of the run's update rule, AdamW or Muon."""
        matrix_eps = None
        muon = None
        if self.optimizer == "muon":
            muon = self.muon.options
        adam_has_matrices = muon is None or muon.skips_routers
        if adam_has_matrices and self.width != 1:
            # muP shrinks the hidden matrices' gradients with the width, so epsilon shrinks too.
            matrix_eps = self.adam_eps / self.width
        return RuleOptions(
            name=self.optimizer,
            beta1=self.adam_beta1,
            beta2=self.adam_beta2,
            eps=self.adam_eps,
            matrix_eps=matrix_eps,
            implementation="apex" if self.adam_impl == "apex" else "torch",
            muon=muon,
        )

    @property
    def bf16_states(self) -> tuple[str, ...]:
        """The names of those of Adam's moments that are stored in bf16."""
        if not self.use_precision_aware_optimizer:
            return ()
        dtypes = {"exp_avg": self.exp_avg_dtype, "exp_avg_sq": self.exp_avg_sq_dtype}
        return tuple(name for name, dtype in dtypes.items() if dtype == "bf16")


@dataclass(frozen=True, kw_only=True)
class PrecisionConfig:
    """Mixed precision and loss scaling."""

    bf16: bool = flag(False, "keep weights and activations in bfloat16, with fp32 master weights")
    fp16: bool = flag(
        False, "keep weights and activations in float16, with fp32 master weights and loss scaling"
    )
    loss_scale: float | None = flag(
        None, "a constant loss scale for --fp16; by default the scale is dynamic", **FLOAT32
    )
    initial_loss_scale: float = flag(
        2.0**32, "first value of the dynamic loss scale of --fp16", above=0, **FLOAT32
    )
    min_loss_scale: float = flag(1.0, "lowest value of the dynamic loss scale of --fp16", above=0)
    loss_scale_window: float = flag(
        1000, "steps without an overflow, after which the dynamic loss scale doubles", at_least=1
    )
    hysteresis: int = flag(
        2, "overflows after which the dynamic loss scale begins to halve", at_least=1
    )
    grad_reduce_in_bf16: bool = flag(
        False, "with --bf16, send gradients between data-parallel ranks in bf16; sums stay in fp32"
    )
    check_for_nan: bool = on_by_default(
        "stop the run when a loss or gradient is NaN or infinite",
        instead="skip that step and go on",
        names=("--no-check-for-nan-in-loss-and-grad",),
    )

    def __post_init__(self) -> None:
        at_most_one(self, "fp16", "bf16")
        if self.dynamic:
            require_order(self, "min_loss_scale", "initial_loss_scale")

    @property
    def name(self) -> str:
        """torch's name for the dtype of the weights and activations."""
        if self.fp16:
            return "float16"
        if self.bf16:
            return "bfloat16"
        return "float32"

    @property
    def reduces_in_bf16(self) -> bool:
        """Whether gradients travel between data-parallel ranks in bf16."""
        return self.grad_reduce_in_bf16 and self.bf16

    @property
    def dynamic(self) -> bool:
        """Whether the run uses fp16 with a dynamic loss scale."""
        return self.fp16 and not self.loss_scale

    @property
    def loss_scaling(self) -> LossScaling:
        """These flags as the plain options of loss scaling. Without fp16 the scale stays at 1."""
        if not self.fp16:
            return LossScaling()
        return LossScaling(
            initial=self.loss_scale or self.initial_loss_scale,
            is_dynamic=self.dynamic,
            minimum=self.min_loss_scale,
            window=self.loss_scale_window,
            hysteresis=self.hysteresis,
        )


@dataclass(frozen=True, kw_only=True)
class ScheduleConfig:
    """The schedules of the learning rate and of weight decay."""

    lr: float = flag(REQUIRED, "peak learning rate", **FLOAT32)
    min_lr: float = flag(0.0, "learning rate at the end of the decay, and after it")
    lr_decay_style: str = flag(
        "linear",
        "how the learning rate decays after the warm-up; WSD (warmup-stable-decay) holds the peak "
        "until a final decay",
        choices=("constant", "linear", "cosine", "inverse-square-root", "WSD"),
    )
    lr_decay_iters: int | None = flag(
        None, "step at which the learning rate's decay ends; by default the run's last", at_least=1
    )
    lr_decay_samples: int | None = flag(
        None,
        "samples after which the learning rate's decay ends, in place of --lr-decay-iters",
        at_least=1,
    )
    max_steps: int | None = flag(
        None,
        "steps of the full run, of which --train-iters runs the first: the schedules of the "
        "learning rate and weight decay span these, whatever --lr-decay-iters is",
        at_least=1,
        at_most=limits.STEPS,
    )
    lr_warmup_iters: int = flag(0, "length of the learning rate's linear warm-up, in steps")
    lr_warmup_samples: int = flag(0, "length of the learning rate's linear warm-up, in samples")
    lr_warmup_fraction: float = flag(
        0.0,
        "length of the learning rate's linear warm-up, as a fraction of the time until its decay "
        "ends",
        below=1,
    )
    lr_warmup_init: float = flag(0.0, "learning rate at the start of the warm-up")
    lr_wsd_decay_style: str = flag(
        "exponential",
        "shape of the final decay of --lr-decay-style WSD",
        choices=("exponential", "linear", "cosine", "minus_sqrt"),
    )
    lr_wsd_decay_iters: int | None = flag(
        None, "length of the final decay of --lr-decay-style WSD, in steps; 0 for none"
    )
    lr_wsd_decay_samples: int | None = flag(
        None, "length of the final decay of --lr-decay-style WSD, in samples; 0 for none"
    )
    decoupled_lr: float | None = flag(
        None,
        "peak learning rate of the word embedding and the output layer; by default --lr",
        **FLOAT32,
    )
    decoupled_min_lr: float | None = flag(
        None,
        "final learning rate of the word embedding and the output layer; by default --min-lr",
        **FLOAT32,
    )
    weight_decay: float = flag(
        0.01, "weight decay of matrices and embeddings; biases and norms have none", **FLOAT32
    )
    weight_decay_incr_style: str = flag(
        "constant",
        "how weight decay moves from --start-weight-decay to --end-weight-decay over the run",
        choices=("constant", "linear", "cosine"),
    )
    start_weight_decay: float | None = flag(
        None,
        "weight decay at the start of the run, with a linear or cosine --weight-decay-incr-style",
        **FLOAT32,
    )
    end_weight_decay: float | None = flag(
        None,
        "weight decay at the end of the run, with a linear or cosine --weight-decay-incr-style",
        **FLOAT32,
    )
    override_scheduler: bool = flag(
        False,
        "on resuming, take the schedules of the learning rate and weight decay from the flags",
        names=("--override-opt_param-scheduler", "--override-opt-param-scheduler"),
    )
    use_checkpoint_scheduler: bool = flag(
        False,
        "on resuming, take the schedules of the learning rate and weight decay from the checkpoint",
        names=("--use-checkpoint-opt_param-scheduler", "--use-checkpoint-opt-param-scheduler"),
    )

    def __post_init__(self) -> None:
        if self.lr:  # --lr 0 is valid, whatever the other rates are
            require_order(self, "min_lr", "lr")
            require_order(self, "lr_warmup_init", "lr")
        at_most_one(self, "lr_decay_iters", "lr_decay_samples")
        at_most_one(self, "max_steps", "lr_decay_samples")
        at_most_one(self, "lr_warmup_iters", "lr_warmup_samples", "lr_warmup_fraction")
        at_most_one(self, "lr_wsd_decay_iters", "lr_wsd_decay_samples")
        at_most_one(self, "override_scheduler", "use_checkpoint_scheduler")
        self._check_weight_decay_schedule()
        if self.lr_decay_style == "WSD" and not (self.has_wsd_length or self.max_steps):
            raise UserError(
                "--lr-decay-style WSD needs --lr-wsd-decay-iters or --lr-wsd-decay-samples"
            )

    @property
    def has_wsd_length(self) -> bool:
        """Whether a flag gives the length of WSD's final decay."""
        return self.lr_wsd_decay_iters is not None or self.lr_wsd_decay_samples is not None

    def _check_weight_decay_schedule(self) -> None:
        are_given = [
            self.start_weight_decay is not None,
            self.end_weight_decay is not None,
            self.weight_decay_incr_style != "constant",
        ]
        if any(are_given) and not all(are_given):
            raise UserError(
                "--start-weight-decay, --end-weight-decay and a --weight-decay-incr-style of "
                "linear or cosine go together; give all three, or --weight-decay alone"
            )
