"""Muon: momentum, made orthogonal by Newton and Schulz's iteration, as Megatron computes it."""

import contextlib
from collections.abc import Callable, Iterator
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from megatron_lite.config.optimizer import MuonOptions, RuleOptions
from megatron_lite.kernels.matmul import upcast
from megatron_lite.limits import FLOAT32
from megatron_lite.messages import require_number
from megatron_lite.optim.rules import AdamW, ApexAdamW, Step, UpdateRule, publish
from megatron_lite.parallel.specs import Matrix, ParameterSpec
from megatron_lite.parallel.zero.bucket import GRADIENT, WEIGHT, FlatShard
from megatron_lite.parallel.zero.owners import MatrixOwners

QUINTICS = (
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)


def newton_schulz(x: Tensor, steps: int, dtype: torch.dtype) -> Tensor:
    """[matrices, rows, columns], with the same singular vectors, and singular values near 1."""
    if x.shape[1] > x.shape[2]:
        return newton_schulz(x.mT, steps, dtype).mT
    norms = torch.linalg.vector_norm(x, dim=2, dtype=torch.float32).norm(dim=1).clamp(min=1e-7)
    x = (x / norms.view(-1, 1, 1)).to(dtype)
    for a, b, c in islice(cycle(QUINTICS), steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(UpdateRule):
    """Only the iteration needs whole matrices, so only its input and its result travel."""

    states, needs_whole_matrices = ("momentum",), True

    def __init__(
        self, momentum: float = 0.9, *, nesterov: bool = False, extra_scale_factor: float = 1.0
    ) -> None:
        self._config = MuonOptions(
            momentum=require_number("momentum", momentum, 0, 1),
            nesterov=bool(nesterov),
            extra_scale_factor=require_number("extra_scale_factor", extra_scale_factor, 0, FLOAT32),
        )
        self._others: UpdateRule = self

    def update(
        self,
        weight: Tensor,
        gradient: Tensor,
        state: dict[str, Tensor],
        lr: Tensor,
        weight_decay: Tensor,
        step: Tensor,
    ) -> None:
        direction = self._direction(gradient.clone(), state["momentum"], 1.0)
        self._orthogonalise(direction.unsqueeze(0))
        weight.mul_(1 - lr * weight_decay).sub_(lr * direction)

    def rule_for(self, spec: ParameterSpec) -> UpdateRule:
        return self if self.accepts_parameter(spec) and spec.role != "embedding" else self._others

    def accepts_parameter(self, spec: ParameterSpec) -> bool:
        return len(spec.global_shape) - spec.is_stacked == 2

    def matrices_of(self, spec: ParameterSpec) -> list[Matrix]:
        is_qkv = len(spec.sections) == 3 and self._config.split_qkv
        return spec.matrices(by_section=is_qkv, by_shard=self._config.by_shard)

    def step_matrices(
        self, runs: list[FlatShard], owners: MatrixOwners, step_of: Callable[[Any], Step]
    ) -> None:
        if type(self).update is not Muon.update:
            return super().step_matrices(runs, owners, step_of)
        steps = [step_of(run.treatment) for run in runs]
        goes_on = 1 - steps[0].overflow if steps else 1.0  # 0 in a step that overflowed
        for run, step in zip(runs, steps, strict=True):
            gradient = run.states[GRADIENT].div_(step.divisor).nan_to_num_(0, 0, 0)
            self._direction(gradient, run.states["momentum"], goes_on)
        sent_as = self._dtype if owners.device.type == "cuda" else torch.float32
        owners.apply(lambda _, x: self._orthogonalise(x[GRADIENT]), [GRADIENT], [GRADIENT], sent_as)
        for run, step in zip(runs, steps, strict=True):
            weight = run.states[WEIGHT].mul_(step.decay_factor)
            weight.addcmul_(run.states[GRADIENT], step.lr.float() * goes_on, value=-1)
        publish(runs)

    @property
    def _dtype(self) -> torch.dtype:
        return torch.float32 if self._config.iterates_in_fp32 else torch.bfloat16

    def _direction(self, gradient: Tensor, momentum: Tensor, goes_on: Any) -> Tensor:
        """Moves the momentum, and writes what is to be made orthogonal over the gradient."""
        beta = self._config.momentum
        momentum.lerp_(gradient, (1 - beta) * goes_on)
        is_nesterov = self._config.nesterov
        return gradient.lerp_(momentum, beta) if is_nesterov else gradient.copy_(momentum)

    def _orthogonalise(self, stack: Tensor) -> None:
        config, (_, rows, columns) = self._config, stack.shape
        size = {
            "spectral": max(rows, columns),
            "shape_scaling": max(1, rows / columns),
            "unit_rms_norm": rows / columns,
        }[config.scale_mode]
        dtype = upcast(stack.new_empty(0, dtype=self._dtype)).dtype
        with _tensor_cores() if stack.is_cuda else contextlib.nullcontext():
            orthogonal = newton_schulz(stack, config.newton_schulz_steps, dtype)
        torch.mul(orthogonal, size**0.5 * config.extra_scale_factor, out=stack)


@contextlib.contextmanager
def _tensor_cores() -> Iterator[None]:
    settings = torch.backends.cuda.matmul
    before, settings.fp32_precision = settings.fp32_precision, "tf32"
    try:
        yield
    finally:
        settings.fp32_precision = before


def rule_of(options: RuleOptions) -> UpdateRule:
    """The run's update rule, which has the parameters that no group gives another."""
    kind = ApexAdamW if options.implementation == "apex" else AdamW
    adam = kind(options.beta1, options.beta2, options.eps)
    if options.matrix_eps is not None:
        adam._for_matrices = kind(options.beta1, options.beta2, options.matrix_eps)
    if options.muon is None:
        return adam
    muon = Muon()
    muon._config = options.muon
    muon._others = adam
    return muon
