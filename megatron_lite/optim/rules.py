"""Update rules: what a step does to some weights, once their gradient is summed and clipped."""

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_lite.kernels import compiler
from megatron_lite.limits import FLOAT32
from megatron_lite.messages import UserError, require_number
from megatron_lite.parallel.specs import Matrix, ParameterSpec
from megatron_lite.parallel.zero.bucket import GRADIENT, WEIGHT, FlatShard
from megatron_lite.parallel.zero.owners import MatrixOwners
from megatron_lite.torch_internals import foreach_mul_, fused_adamw_, mark_length_dynamic

ROWS_AT_ONCE = {"cpu": 2**11, "cuda": 2**17}  # uncompiled, an update makes several copies of them
GOLDEN_STEP = 40_503  # of 2**16; its multiples cover that range as evenly as any can


class Step(NamedTuple):
    number: Tensor  # from 1, without those that overflowed
    lr: Tensor
    weight_decay: Tensor
    divisor: Tensor  # of the gradient, which unscales and clips it
    overflow: Tensor  # 1 if nothing may change

    @property
    def decay_factor(self) -> Tensor:
        """By which decoupled weight decay multiplies the weights."""
        return 1 - (self.lr * self.weight_decay).float() * (1 - self.overflow)


class UpdateRule:
    """`update` treats each element on its own, unless the rule needs whole matrices."""

    states: tuple[str, ...] = ()
    needs_whole_matrices = False

    def update(
        self,
        weight: Tensor,
        gradient: Tensor,
        state: dict[str, Tensor],
        lr: Tensor,
        weight_decay: Tensor,
        step: Tensor,
    ) -> None:
        """Change `weight` and the tensors in `state`, in place. All are fp32."""
        raise UserError(f"the rule {type(self).__name__} has no method `update`; give it one")

    def rule_for(self, spec: ParameterSpec) -> "UpdateRule":
        """As the run's usual rule, it may hand a parameter to another."""
        return self

    def accepts_parameter(self, spec: ParameterSpec) -> bool:
        return True

    def matrices_of(self, spec: ParameterSpec) -> list[Matrix]:
        return spec.matrices()

    def step_matrices(
        self, runs: list[FlatShard], owners: MatrixOwners, step_of: Callable[[Any], Step]
    ) -> None:
        def step_each(treatments: list[Any], stacks: dict[str, Tensor]) -> None:
            for n, treatment in enumerate(treatments):
                matrix = {state: stack[n] for state, stack in stacks.items()}
                self.step_shards(
                    [FlatShard(treatment, 0, matrix, matrix[WEIGHT])], step_of(treatment)
                )

        owners.apply(step_each, [GRADIENT, WEIGHT, *self.states], [WEIGHT, *self.states])
        publish(runs)

    def step_shards(self, runs: list[FlatShard], step: Step) -> None:
        rates = step.lr.float(), step.weight_decay.float()
        numbers = *rates, step.number, step.divisor, step.overflow
        for run in runs:
            published = [run.published] * (run.published.dtype != torch.float32)
            if step.number.is_cuda and compiler.is_enabled() and not self.needs_whole_matrices:
                mark_length_dynamic(*run.states.values(), *published)
                _compiled_update(self, run.states, published, *numbers)
                continue
            rows = len(run.published) if run.published.dim() else 1
            size = ROWS_AT_ONCE.get(step.number.device.type, rows)
            size = rows if self.needs_whole_matrices else size
            for part in (slice(n, n + size) if size < rows else ... for n in range(0, rows, size)):
                states = {name: x[part] for name, x in run.states.items()}
                guarded_update(self, states, [x[part] for x in published], *numbers)


def guarded_update(
    rule: UpdateRule, states: dict[str, Tensor], published: list[Tensor], *numbers: Tensor
) -> None:
    """With no wait for the host. Compiled, it is one kernel, and the copies are never made."""
    lr, weight_decay, number, divisor, overflow = numbers
    new = {name: states[name].to(torch.float32, copy=True) for name in (WEIGHT, *rule.states)}
    weight = new.pop(WEIGHT)
    gradient = (states[GRADIENT] / divisor).where(overflow == 0, 0)
    rule.update(weight, gradient, new, lr, weight_decay, number.clamp(min=1))
    for name, value in (new | {WEIGHT: weight}).items():
        if states[name].dtype == torch.bfloat16:
            value = stochastically_rounded(value, number)
        states[name].copy_(value.where(overflow == 0, states[name]))
    for each in published:
        each.copy_(states[WEIGHT])


def stochastically_rounded(x: Tensor, step: Tensor) -> Tensor:
    """x with bf16's digits, rounded up on that share of the steps which keeps its mean.

    Rounded to the nearest, a moment that is to decay by a thousandth would never change.
    """
    offset = (step.long() * GOLDEN_STEP % 2**16).int()
    return ((x.view(torch.int32) + offset) & -(2**16)).view(torch.float32)


_compiled_update = compiler.compiled(guarded_update, tuned=False)


class AdamW(UpdateRule):
    states = ("exp_avg", "exp_avg_sq")
    _for_matrices: UpdateRule | None = None

    def __init__(self, beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-8) -> None:
        self.betas = require_number("beta1", beta1, 0, 1), require_number("beta2", beta2, 0, 1)
        self.eps = require_number("eps", eps, sys.float_info.min, FLOAT32)
        self._log_betas = [math.log(beta or 1e-30) for beta in self.betas]

    def rule_for(self, spec: ParameterSpec) -> UpdateRule:
        return self._for_matrices if self._for_matrices and spec.role == "matrix" else self

    def update(
        self,
        weight: Tensor,
        gradient: Tensor,
        state: dict[str, Tensor],
        lr: Tensor,
        weight_decay: Tensor,
        step: Tensor,
    ) -> None:
        first = state["exp_avg"].lerp_(gradient, 1 - self.betas[0])
        second = state["exp_avg_sq"].lerp_(gradient * gradient, 1 - self.betas[1])
        corrections = [-(step * log_beta).expm1() for log_beta in self._log_betas]  # 1 - beta**step
        size = (second / corrections[1]).sqrt() + self.eps
        weight.mul_(1 - lr * weight_decay).sub_(lr / corrections[0] * first / size)

    def step_shards(self, runs: list[FlatShard], step: Step) -> None:
        # torch's kernel writes the gradients back, and leaves the weights for another pass.
        is_compiled = step.number.is_cuda and compiler.is_enabled()
        if type(self) is not AdamW or is_compiled or _has_bf16_states(runs):
            return super().step_shards(runs, step)
        masters, gradients, first, second = _columns(runs)
        lr: Any
        if step.number.is_cpu:
            lr = step.lr.item()
            weight_decay = step.weight_decay.item()
        else:  # the kernel takes its decay as a number, which a CUDA graph would fix
            foreach_mul_(masters, step.decay_factor)
            lr = step.lr.float()
            weight_decay = 0.0
        fused_adamw_(
            masters, gradients, first, second, [], [step.number] * len(runs), lr=lr,
            beta1=self.betas[0], beta2=self.betas[1], eps=self.eps, weight_decay=weight_decay,
            amsgrad=False, maximize=False, grad_scale=step.divisor, found_inf=step.overflow,
        )  # fmt: skip
        publish(runs)


class ApexAdamW(AdamW):
    """FusedAdam takes its step number from the host, so this waits for the device once a step."""

    def step_shards(self, runs: list[FlatShard], step: Step) -> None:
        from apex.optimizers import FusedAdam

        if _has_bf16_states(runs):
            return super().step_shards(runs, step)
        if step.overflow.item():
            return
        columns = _columns(runs)
        rates = {"lr": step.lr.item(), "weight_decay": step.weight_decay.item()}
        adam = FusedAdam(columns[0], betas=self.betas, eps=self.eps, **rates)
        adam.param_groups[0]["step"] = int(step.number) - 1
        for master, gradient, *moments in zip(*columns, strict=True):
            master.grad = gradient.div_(step.divisor)
            adam.state[master] = dict(zip(self.states, moments, strict=True))
        adam.step()
        publish(runs)


def require_apex(device: torch.device) -> None:
    try:
        from apex.optimizers import FusedAdam  # noqa: F401
    except ImportError:
        raise UserError(
            "--adam-impl apex needs NVIDIA's apex, built from https://github.com/NVIDIA/apex "
            "with APEX_CPP_EXT=1 APEX_CUDA_EXT=1 pip install --no-build-isolation . (the "
            "`apex` on PyPI is another project); or use --adam-impl torch"
        ) from None
    if device.type != "cuda":
        raise UserError("--adam-impl apex runs only on GPUs; use --adam-impl torch")


def name_of(rule: UpdateRule) -> str:
    return type(rule).__name__.removeprefix("Apex")


def publish(runs: list[FlatShard]) -> None:
    for run in runs:
        if run.published.dtype != torch.float32:
            run.published.copy_(run.states[WEIGHT])


def _has_bf16_states(runs: list[FlatShard]) -> bool:
    return any(x.dtype == torch.bfloat16 for x in runs[0].states.values())


def _columns(runs: list[FlatShard]) -> list[list[Tensor]]:
    return [[run.states[name] for run in runs] for name in (WEIGHT, GRADIENT, *AdamW.states)]
