"""What the optimizer is told: its update rule, its groups of parameters, and its loss scaling."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from fnmatch import fnmatchcase
from typing import Any, Literal

from megatron_lite.limits import FLOAT32
from megatron_lite.messages import require

ROLES = ("matrix", "vector", "embedding", "positions")


@dataclass(frozen=True, kw_only=True)
class LossScaling:
    """How the loss is scaled so that fp16's gradients do not underflow."""

    initial: float = 1.0
    is_dynamic: bool = False  # if not, the scale stays as it starts
    minimum: float = 1.0
    window: float = 1000  # steps without an overflow, after which the scale doubles
    hysteresis: int = 2  # overflows after which it halves


@dataclass(frozen=True, kw_only=True)
class MuonOptions:
    """The options of Muon, with Megatron's defaults."""

    momentum: float = 0.9
    nesterov: bool = False
    newton_schulz_steps: int = 5
    scale_mode: str = "spectral"  # or "shape_scaling" or "unit_rms_norm"
    extra_scale_factor: float = 1.0
    split_qkv: bool = True  # Q, K and V are three matrices
    by_shard: bool = False  # each tensor rank's shard is a matrix of its own
    iterates_in_fp32: bool = False  # and not in bf16


@dataclass(frozen=True, kw_only=True)
class RuleOptions:
    """The update rule of a run, for each parameter that no group gives another."""

    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    matrix_eps: float | None = None  # Adam's epsilon for matrices, where muP scales it
    implementation: Literal["torch", "apex"] = "torch"
    muon: MuonOptions | None = None  # with this, Adam steps only what is no hidden matrix


@dataclass(frozen=True)
class ParameterGroup:
    """Parameters, chosen by a glob on the global name and by role, and how they are trained."""

    glob: str = "*"
    _: KW_ONLY
    role: str | None = None
    rule: Any = None
    lr_scale: float = 1.0
    weight_decay: float | None = None
    frozen: bool = False

    def __post_init__(self) -> None:
        require(isinstance(self.glob, str), "glob", self.glob, 'a text such as "blocks.*.mlp.*"')
        require(self.role in (None, *ROLES), "role", self.role, f"one of {', '.join(ROLES)}")
        for name, x in (("lr_scale", self.lr_scale), ("weight_decay", self.weight_decay or 0)):
            is_valid = isinstance(x, int | float) and 0 <= x <= FLOAT32
            require(is_valid, name, x, f"a number from 0 to {FLOAT32:g}")

    def has(self, name: str, role: str) -> bool:
        return fnmatchcase(name, self.glob) and self.role in (None, role)


def require_groups(groups: Any) -> None:
    is_list = isinstance(groups, Sequence) and all(isinstance(g, ParameterGroup) for g in groups)
    require(is_list, "parameter_groups", groups, "a list of ParameterGroup")


@dataclass(frozen=True)
class ParameterOptions:
    """How one parameter is trained. A frozen one has none."""

    rule: Any
    lr_scale: float
    weight_decay: float | None  # None for the run's
    has_embedding_rate: bool
