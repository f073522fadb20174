"""The optimizer's configuration: its update rule, its parameter groups, and its loss scaling."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from fnmatch import fnmatchcase
from typing import Any, Literal

from megatron_lite.limits import FLOAT32
from megatron_lite.messages import require

# What a parameter is to the optimizer. "embedding" is the word embedding and the output layer,
# "positions" the learned position embedding, and "matrix" any other of two dimensions or more.
ROLES = ("matrix", "vector", "embedding", "positions")
ROUTER_MATRICES = "*.router.weight"  # a glob on the parameters' names


@dataclass(frozen=True, kw_only=True)
class LossScaling:
    """How the loss is scaled so that fp16's gradients do not underflow."""

    initial: float = 1.0
    is_dynamic: bool = False  # if not, the scale stays as it starts
    minimum: float = 1.0
    window: float = 1000  # steps without an overflow, after which the scale doubles
    hysteresis: int = 2  # overflows after which the scale halves


@dataclass(frozen=True, kw_only=True)
class MuonOptions:
    """The hyperparameters of the Muon update rule."""

    momentum: float = 0.9
    nesterov: bool = False
    newton_schulz_steps: int = 5
    # How an update is scaled by its matrix's shape: "spectral", "shape_scaling" or "unit_rms_norm".
    scale_mode: str = "spectral"
    extra_scale_factor: float = 1.0
    split_qkv: bool = True  # orthogonalize Q, K and V as three matrices
    by_shard: bool = False  # orthogonalize each tensor-parallel shard as a matrix of its own
    iterates_in_fp32: bool = False  # run the Newton-Schulz iteration in fp32, and not in bf16
    skips_routers: bool = False  # AdamW trains the matrices of the MoE routers


@dataclass(frozen=True, kw_only=True)
class RuleOptions:
    """A run's default update rule, which trains each parameter that no group gives a rule."""

    name: str = "adam"  # of the built-in rule
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    matrix_eps: float | None = None  # Adam's epsilon for hidden matrices, where muP scales it
    implementation: Literal["torch", "apex"] = "torch"  # whose fused kernel AdamW uses
    muon: MuonOptions | None = None  # if given, Muon trains the matrices, and AdamW the rest


@dataclass(frozen=True)
class ParameterGroup:
    """Parameters, chosen by a glob on the global name and by role, and how they are trained."""

    glob: str = "*"
    _: KW_ONLY
    excluding: Sequence[str] = ()  # globs on the names that it leaves out
    role: str | None = None  # one of ROLES; None for any
    rule: Any = None  # an UpdateRule, whose module needs torch; None for the run's default
    lr_scale: float = 1.0
    weight_decay: float | None = None  # None for the run's, or for 0 if the parameter is a vector
    decays_vectors: bool = False  # its vectors have the run's weight decay, as matrices do
    frozen: bool = False

    def __post_init__(self) -> None:
        require(isinstance(self.glob, str), "glob", self.glob, 'a text such as "blocks.*.mlp.*"')
        are_globs = isinstance(self.excluding, list | tuple) and all(
            isinstance(glob, str) for glob in self.excluding
        )
        require(are_globs, "excluding", self.excluding, 'a list such as ["*.adapter.*"]')
        require(self.role in (None, *ROLES), "role", self.role, f"one of {', '.join(ROLES)}")
        _require_factor("lr_scale", self.lr_scale)
        if self.weight_decay is not None:
            _require_factor("weight_decay", self.weight_decay)

    def has(self, name: str, role: str) -> bool:
        """Whether the parameter with this global name and role belongs to the group."""
        if any(fnmatchcase(name, glob) for glob in self.excluding):
            return False
        return fnmatchcase(name, self.glob) and self.role in (None, role)


@dataclass(frozen=True)
class ParameterOptions:
    """How one parameter is trained, after all of its groups are applied. A frozen one has none."""

    rule: Any  # an UpdateRule
    lr_scale: float
    weight_decay: float | None  # None to follow the run's schedule
    has_embedding_rate: bool  # it follows the embeddings' learning rate, and not the main one


def require_groups(groups: object) -> None:
    """Refuse a user's `parameter_groups` unless it is a sequence of `ParameterGroup`."""
    is_valid = isinstance(groups, Sequence) and all(
        isinstance(group, ParameterGroup) for group in groups
    )
    require(is_valid, "parameter_groups", groups, "a list of ParameterGroup")


def _require_factor(name: str, value: object) -> None:
    """Refuse a value that is no number, is negative, or is too large for fp32."""
    is_valid = isinstance(value, int | float) and 0 <= value <= FLOAT32
    require(is_valid, name, value, f"a number from 0 to {FLOAT32:g}")
