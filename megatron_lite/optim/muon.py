"""Muon: momentum that is orthogonalized by a Newton-Schulz iteration, as Megatron computes it.

Jordan et al., "Muon: An optimizer for hidden layers in neural networks",
https://kellerjordan.github.io/posts/muon/
Liu et al., "Muon is Scalable for LLM Training", https://arxiv.org/abs/2502.16982
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from megatron_lite.config.optimizer import MuonOptions, ParameterOptions
from megatron_lite.kernels.matmul import upcast
from megatron_lite.limits import FLOAT32
from megatron_lite.messages import require_number
from megatron_lite.optim.step import copy_to_model
from megatron_lite.optim.update_rule import StepLookup, UpdateRule
from megatron_lite.parallel.specs import Matrix, ParameterSpec
from megatron_lite.parallel.zero.bucket import GRADIENT, WEIGHT, FlatShard
from megatron_lite.parallel.zero.owners import MatrixOwners

# (a, b, c) of each iteration, which maps a singular value s to a * s + b * s**3 + c * s**5.
QUINTIC_COEFFICIENTS = (
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)


def newton_schulz(x: Tensor, steps: int, dtype: torch.dtype) -> Tensor:
    """Orthogonalize a stack of matrices approximately, by Newton-Schulz iterations in `dtype`.

    `x` is [matrices, rows, columns]. Each matrix keeps its singular vectors, and its singular
    values end near 1.
    """
    _, rows, columns = x.shape
    if rows > columns:  # the transpose has the smaller Gram matrix
        return newton_schulz(x.mT, steps, dtype).mT

    # Divided by the Frobenius norm, no singular value is above 1, so the iteration converges.
    row_norms = torch.linalg.vector_norm(x, dim=2, dtype=torch.float32)
    norms = row_norms.norm(dim=1).clamp(min=1e-7)
    x = (x / norms.view(-1, 1, 1)).to(dtype)

    for step in range(steps):
        a, b, c = QUINTIC_COEFFICIENTS[step % len(QUINTIC_COEFFICIENTS)]
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)  # b * gram + c * gram @ gram
        x = torch.baddbmm(x, polynomial, x, beta=a)  # a * x + polynomial @ x
    return x


class Muon(UpdateRule):
    """The update rule that moves each weight matrix along its orthogonalized momentum."""

    states = ("momentum",)
    needs_whole_matrices = True

    def __init__(
        self, momentum: float = 0.9, *, nesterov: bool = False, extra_scale_factor: float = 1.0
    ) -> None:
        self._options = MuonOptions(
            momentum=require_number("momentum", momentum, 0, 1),
            nesterov=bool(nesterov),
            extra_scale_factor=require_number("extra_scale_factor", extra_scale_factor, 0, FLOAT32),
        )

    @classmethod
    def from_options(cls, options: MuonOptions) -> "Muon":
        """Build a Muon from all of its options, of which the constructor takes only three."""
        muon = cls()
        muon._options = options
        return muon

    def update(
        self,
        weight: Tensor,
        gradient: Tensor,
        state: dict[str, Tensor],
        lr: Tensor,
        weight_decay: Tensor,
        step: Tensor,
    ) -> None:
        direction = gradient.clone()
        self._apply_momentum(direction, state["momentum"])
        self._orthogonalize(direction.unsqueeze(0))
        weight.mul_(1 - lr * weight_decay)
        weight.sub_(lr * direction)

    def accepts_parameter(self, spec: ParameterSpec) -> bool:
        """Whether the parameter is a matrix, or a stack of the experts' matrices."""
        dimensions = 3 if spec.is_stacked else 2
        return len(spec.global_shape) == dimensions

    def matrices_of(self, spec: ParameterSpec) -> list[Matrix]:
        """Split a parameter as Megatron's Muon does: Q, K and V apart, a gated MLP's as one."""
        is_qkv = len(spec.sections) == 3
        return spec.matrices(
            by_section=is_qkv and self._options.split_qkv, by_shard=self._options.by_shard
        )

    def step_matrices(
        self, shards: list[FlatShard], owners: MatrixOwners, step_of: StepLookup
    ) -> None:
        """Take Muon's step with less traffic than the default, by sending only the directions.

        The momentum and the weights change elementwise, so they stay in their shards. Only the
        orthogonalization needs unsharded matrices. The directions use the gradients' memory.
        """
        if type(self).update is not Muon.update:  # a subclass that computes something else
            super().step_matrices(shards, owners, step_of)
            return

        steps = [step_of(shard.options) for shard in shards]
        # A factor of 0 cancels a step that overflowed, with no wait for the device.
        is_finite: Tensor | float = 1.0
        if steps:
            is_finite = 1 - steps[0].overflow

        for shard, step in zip(shards, steps, strict=True):
            gradient = shard.states[GRADIENT].div_(step.divisor)
            gradient.nan_to_num_(0, 0, 0)  # as 0 times NaN would be NaN
            self._apply_momentum(gradient, shard.states["momentum"], is_finite)

        def orthogonalize_stack(_: list[ParameterOptions], stacks: dict[str, Tensor]) -> None:
            self._orthogonalize(stacks[GRADIENT])

        sent_dtype = self._iteration_dtype if owners.device.type == "cuda" else torch.float32
        owners.apply(orthogonalize_stack, [GRADIENT], [GRADIENT], sent_dtype)

        for shard, step in zip(shards, steps, strict=True):
            direction = shard.states[GRADIENT]
            weight = shard.states[WEIGHT]
            weight.mul_(step.decay_factor)
            weight.addcmul_(direction, step.lr.float() * is_finite, value=-1)
        copy_to_model(shards)

    @property
    def _iteration_dtype(self) -> torch.dtype:
        return torch.float32 if self._options.iterates_in_fp32 else torch.bfloat16

    def _apply_momentum(
        self, gradient: Tensor, momentum: Tensor, is_finite: Tensor | float = 1.0
    ) -> None:
        """Add the gradient to the momentum, then overwrite it with the direction to orthogonalize.

        If `is_finite` is 0, the momentum stays as it is.
        """
        beta = self._options.momentum
        momentum.lerp_(gradient, (1 - beta) * is_finite)
        if self._options.nesterov:
            gradient.lerp_(momentum, beta)
        else:
            gradient.copy_(momentum)

    def _orthogonalize(self, stack: Tensor) -> None:
        """Orthogonalize and scale each matrix of a [matrices, rows, columns] stack, in place."""
        options = self._options
        # A CPU that has no bf16 instructions iterates in fp32.
        dtype = upcast(stack.new_empty(0, dtype=self._iteration_dtype)).dtype
        with _tf32_matmuls() if stack.is_cuda else contextlib.nullcontext():
            orthogonal = newton_schulz(stack, options.newton_schulz_steps, dtype)

        _, rows, columns = stack.shape
        scale = _scale_for_shape(options.scale_mode, rows, columns) * options.extra_scale_factor
        torch.mul(orthogonal, scale, out=stack)


def _scale_for_shape(mode: str, rows: int, columns: int) -> float:
    """The factor on the orthogonal update of a [rows, columns] weight, by Megatron's scale mode."""
    match mode:
        case "spectral":
            return max(rows, columns) ** 0.5
        case "shape_scaling":
            return max(1, rows / columns) ** 0.5
        case "unit_rms_norm":
            return (rows / columns) ** 0.5
    raise ValueError(f"Muon has no scale mode {mode!r}")


@contextlib.contextmanager
def _tf32_matmuls() -> Iterator[None]:
    """Let fp32 matmuls use a GPU's tensor cores, in TF32, within this context."""
    settings = torch.backends.cuda.matmul
    previous = settings.fp32_precision
    settings.fp32_precision = "tf32"
    try:
        yield
    finally:
        settings.fp32_precision = previous
