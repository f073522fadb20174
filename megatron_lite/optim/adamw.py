"""AdamW, the default update rule.

Kingma and Ba, "Adam: A Method for Stochastic Optimization", https://arxiv.org/abs/1412.6980
Loshchilov and Hutter, "Decoupled Weight Decay Regularization", https://arxiv.org/abs/1711.05101
"""

import math
import sys

import torch
from torch import Tensor

from megatron_lite.kernels import compiler
from megatron_lite.limits import FLOAT32
from megatron_lite.messages import require_number
from megatron_lite.optim.step import Step, copy_to_model
from megatron_lite.optim.update_rule import UpdateRule
from megatron_lite.parallel.zero.bucket import GRADIENT, WEIGHT, FlatShard
from megatron_lite.torch_internals import foreach_mul_, fused_adamw_

TINY_BETA = 1e-30  # stands in for a beta of 0, which has no logarithm


class AdamW(UpdateRule):
    """Adam with decoupled weight decay. It computes what `torch.optim.AdamW` does."""

    states = ("exp_avg", "exp_avg_sq")

    def __init__(self, beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-8) -> None:
        beta1 = require_number("beta1", beta1, 0, 1)
        beta2 = require_number("beta2", beta2, 0, 1)
        self.betas = (beta1, beta2)
        self.eps = require_number("eps", eps, sys.float_info.min, FLOAT32)
        self._log_betas = [math.log(beta if beta > 0 else TINY_BETA) for beta in self.betas]

    def update(
        self,
        weight: Tensor,
        gradient: Tensor,
        state: dict[str, Tensor],
        lr: Tensor,
        weight_decay: Tensor,
        step: Tensor,
    ) -> None:
        beta1, beta2 = self.betas
        exp_avg = state["exp_avg"].lerp_(gradient, 1 - beta1)
        exp_avg_sq = state["exp_avg_sq"].lerp_(gradient * gradient, 1 - beta2)

        # The bias corrections are 1 - beta**step. By expm1 they keep their digits for beta near 1.
        log_beta1, log_beta2 = self._log_betas
        correction1 = -(step * log_beta1).expm1()
        correction2 = -(step * log_beta2).expm1()

        denominator = (exp_avg_sq / correction2).sqrt() + self.eps
        weight.mul_(1 - lr * weight_decay)
        weight.sub_(lr / correction1 * exp_avg / denominator)

    def step_shards(self, shards: list[FlatShard], step: Step) -> None:
        """Step flat shards by torch's fused AdamW kernel where it is best, or else by `update`."""
        is_subclass = type(self) is not AdamW  # which may compute something else
        # Compiled, `update` moves less memory than torch's kernel, which writes the gradients back
        # and leaves the model's copy of the weights for another pass.
        is_compiled = step.number.is_cuda and compiler.is_enabled()
        if is_subclass or is_compiled or has_bf16_states(shards):
            super().step_shards(shards, step)
        else:
            self._step_with_fused_kernel(shards, step)

    def _step_with_fused_kernel(self, shards: list[FlatShard], step: Step) -> None:
        weights = [shard.states[WEIGHT] for shard in shards]
        lr: float | Tensor
        if step.number.is_cpu:
            lr = step.lr.item()
            weight_decay = step.weight_decay.item()
        else:
            # The kernel takes its decay as a Python number, which a CUDA graph would freeze.
            foreach_mul_(weights, step.decay_factor)
            lr = step.lr.float()
            weight_decay = 0.0
        fused_adamw_(
            weights,
            [shard.states[GRADIENT] for shard in shards],
            [shard.states["exp_avg"] for shard in shards],
            [shard.states["exp_avg_sq"] for shard in shards],
            [],  # AMSGrad's maxima
            [step.number] * len(shards),
            lr=lr,
            beta1=self.betas[0],
            beta2=self.betas[1],
            eps=self.eps,
            weight_decay=weight_decay,
            amsgrad=False,
            maximize=False,
            grad_scale=step.divisor,
            found_inf=step.overflow,
        )
        copy_to_model(shards)


def has_bf16_states(shards: list[FlatShard]) -> bool:
    """Whether one rule's shards keep a moment in bf16, which the fused kernels cannot step."""
    return any(state.dtype == torch.bfloat16 for state in shards[0].states.values())
