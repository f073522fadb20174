"""The optimizer, precision and the learning rate."""

from dataclasses import dataclass, field

from megatron_lite.arguments.flag import FLOAT32, REQUIRED, at_most_one, flag, require_order
from megatron_lite.config.optimizer import LossScaling, MuonOptions, RuleOptions
from megatron_lite.messages import UserError

MOMENT_TYPES = "fp32", "bf16", "fp16", "fp8"
ONE_LIST = "give it once, with all of its globs"


@dataclass(frozen=True, kw_only=True)
class MuonConfig:
    """Muon."""

    muon_momentum: float = flag(0.9, "decay of the momentum", below=1)
    muon_use_nesterov: bool = flag(
        False, "look one step ahead", names=("--muon-use-nesterov", "--muon-nesterov")
    )
    muon_num_ns_steps: int = flag(5, "Newton-Schulz iterations", at_least=1, at_most=100)
    muon_scale_mode: str = flag(
        "spectral",
        "an update grows by the root of max(out, in), of max(1, out / in), or of out / in",
        choices=("spectral", "shape_scaling", "unit_rms_norm"),
    )
    muon_extra_scale_factor: float = flag(1.0, "and by this", **FLOAT32)
    muon_split_qkv: bool = flag(
        True, "take Q, K and V as one matrix", names=("--muon-no-split-qkv",)
    )
    muon_tp_mode: str = flag(
        "duplicated",
        "blockwise takes each tensor rank's shard as a matrix; the others take whole ones",
        choices=("blockwise", "duplicated", "distributed"),
    )
    muon_fp32_matmul_prec: str = flag(
        "medium",
        "iterate in bf16 where the device is quick at it; with high, in fp32 (TF32 on GPUs)",
        choices=("low", "medium", "high"),
    )

    @property
    def options(self) -> MuonOptions:
        return MuonOptions(
            momentum=self.muon_momentum,
            nesterov=self.muon_use_nesterov,
            newton_schulz_steps=self.muon_num_ns_steps,
            scale_mode=self.muon_scale_mode,
            extra_scale_factor=self.muon_extra_scale_factor,
            split_qkv=self.muon_split_qkv,
            by_shard=self.muon_tp_mode == "blockwise",
            iterates_in_fp32=self.muon_fp32_matmul_prec == "high",
        )


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    """Optimizer."""

    optimizer: str = flag(
        "adam",
        "AdamW, or Muon for the matrices; dist_muon adds --use-distributed-optimizer",
        choices=("adam", "muon", "dist_muon"),
    )
    adam_beta1: float = flag(0.9, "decay of the first moment", below=1)
    adam_beta2: float = flag(0.999, "decay of the second moment", below=1)
    adam_eps: float = flag(1e-8, "added to the denominator", above=0, **FLOAT32)
    clip_grad: float = flag(1.0, "largest global gradient norm; 0 for no clipping")
    adam_impl: str = flag("torch", "whose fused kernel steps the shard", choices=("torch", "apex"))
    freeze: tuple[str, ...] = flag(
        (), "globs on the names of parameters that do not train", once=ONE_LIST
    )
    lr_scale: tuple[str, ...] = flag(
        (), "GLOB=FACTOR ...: multiply those parameters' rate", once=ONE_LIST
    )
    embedding_weight_decay: bool = flag(True, "no decay for the embeddings")
    use_precision_aware_optimizer: bool = flag(False, "keep Adam's moments in the next two types")
    exp_avg_dtype: str = flag("fp32", "of the first; fp16 and fp8 mean fp32", choices=MOMENT_TYPES)
    exp_avg_sq_dtype: str = flag("fp32", "of the second", choices=MOMENT_TYPES)

    width: float = 1.0  # the hidden size over that of --use-mup's base
    muon: MuonConfig = field(default_factory=MuonConfig)

    @property
    def rule(self) -> RuleOptions:
        is_adam = self.optimizer == "adam"
        return RuleOptions(
            beta1=self.adam_beta1,
            beta2=self.adam_beta2,
            eps=self.adam_eps,
            matrix_eps=self.adam_eps / self.width if is_adam and self.width != 1 else None,
            implementation="apex" if self.adam_impl == "apex" else "torch",
            muon=None if is_adam else self.muon.options,
        )

    @property
    def bf16_states(self) -> tuple[str, ...]:
        types = {"exp_avg": self.exp_avg_dtype, "exp_avg_sq": self.exp_avg_sq_dtype}
        names = (name for name, kind in types.items() if kind == "bf16")
        return tuple(names) if self.use_precision_aware_optimizer else ()


@dataclass(frozen=True, kw_only=True)
class PrecisionConfig:
    """Precision."""

    bf16: bool = flag(False, "weights and activations in bfloat16, with fp32 masters")
    fp16: bool = flag(False, "weights and activations in float16, with fp32 masters")
    loss_scale: float | None = flag(None, "a constant loss scale for --fp16", **FLOAT32)
    initial_loss_scale: float = flag(2.0**32, "where the dynamic scale starts", above=0, **FLOAT32)
    min_loss_scale: float = flag(1.0, "the dynamic scale's floor", above=0)
    loss_scale_window: float = flag(1000, "good steps after which it doubles", at_least=1)
    hysteresis: int = flag(2, "overflows after which it halves", at_least=1)
    grad_reduce_in_bf16: bool = flag(
        False, "with --bf16, send gradients between data ranks in bf16; every sum is in fp32"
    )
    check_for_nan: bool = flag(
        True,
        "skip a step whose loss or gradient is not finite, and go on",
        names=("--no-check-for-nan-in-loss-and-grad",),
    )

    def __post_init__(self) -> None:
        at_most_one(self, "fp16", "bf16")
        if self.dynamic:
            require_order(self, "min_loss_scale", "initial_loss_scale")

    @property
    def name(self) -> str:
        return "float16" if self.fp16 else "bfloat16" if self.bf16 else "float32"

    @property
    def reduces_in_bf16(self) -> bool:
        return self.grad_reduce_in_bf16 and self.bf16

    @property
    def dynamic(self) -> bool:
        return self.fp16 and not self.loss_scale

    @property
    def loss_scaling(self) -> LossScaling:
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
    """Learning rate and weight decay."""

    lr: float = flag(REQUIRED, "peak learning rate", **FLOAT32)
    min_lr: float = flag(0.0, "the rate after the decay")
    lr_decay_style: str = flag(
        "linear",
        "shape of the decay",
        choices=("constant", "linear", "cosine", "inverse-square-root", "WSD"),
    )
    lr_decay_iters: int | None = flag(
        None, "step at which the decay ends; by default the run's last", at_least=1
    )
    lr_decay_samples: int | None = flag(None, "the same, in samples", at_least=1)
    lr_warmup_iters: int = flag(0, "steps of linear warm-up")
    lr_warmup_samples: int = flag(0, "the same, in samples")
    lr_warmup_fraction: float = flag(0.0, "the same, as a share of the decay", below=1)
    lr_warmup_init: float = flag(0.0, "the rate at which the warm-up starts")
    lr_wsd_decay_style: str = flag(
        "exponential",
        "shape of WSD's last part",
        choices=("exponential", "linear", "cosine", "minus_sqrt"),
    )
    lr_wsd_decay_iters: int | None = flag(None, "steps of WSD's last part", at_least=1)
    lr_wsd_decay_samples: int | None = flag(None, "the same, in samples", at_least=1)
    decoupled_lr: float | None = flag(
        None, "peak rate of the word embedding and output weights; by default --lr", **FLOAT32
    )
    decoupled_min_lr: float | None = flag(None, "their floor; by default --min-lr", **FLOAT32)
    weight_decay: float = flag(0.01, "weight decay of matrices and embeddings", **FLOAT32)
    weight_decay_incr_style: str = flag(
        "constant", "how it moves over the run", choices=("constant", "linear", "cosine")
    )
    start_weight_decay: float | None = flag(None, "where it starts, if it moves", **FLOAT32)
    end_weight_decay: float | None = flag(None, "where it ends, if it moves", **FLOAT32)
    override_scheduler: bool = flag(
        False,
        "on resuming, take the schedule from the flags",
        names=("--override-opt_param-scheduler", "--override-opt-param-scheduler"),
    )
    use_checkpoint_scheduler: bool = flag(
        False,
        "on resuming, take the schedule from the checkpoint",
        names=("--use-checkpoint-opt_param-scheduler", "--use-checkpoint-opt-param-scheduler"),
    )

    def __post_init__(self) -> None:
        if self.lr:
            require_order(self, "min_lr", "lr")
            require_order(self, "lr_warmup_init", "lr")
        at_most_one(self, "lr_decay_iters", "lr_decay_samples")
        at_most_one(self, "lr_warmup_iters", "lr_warmup_samples", "lr_warmup_fraction")
        at_most_one(self, "lr_wsd_decay_iters", "lr_wsd_decay_samples")
        at_most_one(self, "override_scheduler", "use_checkpoint_scheduler")
        moves = self.weight_decay_incr_style != "constant"
        if any((end is None) == moves for end in (self.start_weight_decay, self.end_weight_decay)):
            raise UserError(
                "--start-weight-decay, --end-weight-decay and a --weight-decay-incr-style of "
                "linear or cosine go together; give all three, or --weight-decay alone"
            )
        has_last_part = self.lr_wsd_decay_iters or self.lr_wsd_decay_samples
        if self.lr_decay_style == "WSD" and not has_last_part:
            raise UserError(
                "--lr-decay-style WSD needs --lr-wsd-decay-iters or --lr-wsd-decay-samples"
            )
