"""The router of a mixture of experts (MoE), and the losses that keep the experts balanced.

A forward pass changes nothing in the router, and only reports its counts to the context. So it
may be recomputed or repeated. `training/balance.py` moves the balancing biases after the step.

Fedus et al., "Switch Transformers" (2021), https://arxiv.org/abs/2101.03961: the balancing loss
Zoph et al., "ST-MoE" (2022), https://arxiv.org/abs/2202.08906: the z-loss
DeepSeek-AI, "DeepSeek-V3" (2024), https://arxiv.org/abs/2412.19437: the bias, and the groups
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.config.model import MoESpec
from megatron_lite.config.model_options import GLOBAL_BALANCE, ROUTER_Z_LOSS, SEQUENCE_BALANCE
from megatron_lite.kernels.matmul import upcast
from megatron_lite.model.context import ForwardContext
from megatron_lite.model.layer import LayerConfig

LOSS_PREFIX = "router/"  # before a loss's label, in the name of its metric
LOGITS_DTYPES = {None: None, "fp32": torch.float32, "fp64": torch.float64}


class Routes(NamedTuple):
    """Where each token goes. All three are [tokens, top_k]."""

    choices: Tensor  # the experts' numbers
    weights: Tensor  # of their outputs
    is_kept: Tensor | None  # whether the expert had room; None if experts take any number


class Router(nn.Module):
    """Scores the experts for each token, and chooses the top k of them."""

    expert_bias: Tensor | None

    def __init__(self, layer: LayerConfig, moe: MoESpec) -> None:
        super().__init__()
        spec = moe.router
        self.experts = moe.experts
        self.top_k = spec.top_k
        self.is_sigmoid = spec.score == "sigmoid"
        self.is_pre_softmax = spec.pre_softmax
        self.normalises = spec.normalises
        self.weight_scale = spec.weight_scale
        self.groups = spec.groups
        self.group_top_k = spec.group_top_k
        self.group_score_top_k = spec.group_score_top_k

        options = layer.options.routing
        self.capacity_factor = options.capacity_factor
        self.drop_policy = options.drop_policy
        self.logits_dtype = LOGITS_DTYPES[options.logits_dtype]
        self.is_random = options.is_random
        self.losses = dict(options.losses)
        self.running_total_size = moe.experts if GLOBAL_BALANCE in self.losses else 0

        self.weight = layer.parameter(moe.experts, layer.model.hidden_size, std=layer.init_std)
        self.bias = layer.parameter(moe.experts) if moe.expert.bias else None
        expert_bias = torch.zeros(moe.experts) if spec.has_balancing_bias else None
        self.register_buffer("expert_bias", expert_bias)

    def forward(self, x: Tensor, context: ForwardContext) -> Routes:
        """Route the tokens of x [s, b, h], in the order of x.flatten(0, 1)."""
        logits = self._logits(x.flatten(0, 1))  # [tokens, experts]
        if self.is_random:  # the values are the noise's, and the gradient goes straight through
            logits = logits - logits.detach() + context.normal_noise(self.experts).flatten(0, 1)
        scores = logits.sigmoid() if self.is_sigmoid else logits.softmax(1)
        choices, weights = self._choose(logits, scores)
        is_kept = None
        if self.capacity_factor is not None:
            is_kept = self._within_capacity(choices, weights.detach(), self.capacity_factor)
        if torch.is_grad_enabled():
            self._log_loads(context, choices, is_kept)
            self._add_losses(context, logits, scores, choices, samples=x.shape[1])
        if is_kept is not None:
            weights = weights * is_kept
        return Routes(choices, (weights * self.weight_scale).float(), is_kept)

    def _logits(self, x: Tensor) -> Tensor:
        """Each expert's logit, rounded to the router's type, and then held in at least fp32."""
        dtype = self.logits_dtype or x.dtype
        operands = [x, self.weight]
        if self.bias is not None:
            operands.append(self.bias)
        logits = F.linear(*[upcast(operand.to(dtype)) for operand in operands])
        return logits.to(dtype).to(torch.promote_types(dtype, torch.float32))

    def _choose(self, logits: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts, and the weights of their outputs."""
        if not self.is_sigmoid and not self.is_pre_softmax:
            choices = self._top_k(logits.detach())
            return choices, logits.gather(1, choices).softmax(1)
        choices = self._top_k(scores.detach())
        weights = scores.gather(1, choices)
        if self.is_sigmoid and self.normalises and self.top_k > 1:
            weights = _normalised(weights)
        return choices, weights

    def _top_k(self, scores: Tensor) -> Tensor:
        """The best experts after the balancing bias, and within the best groups."""
        if self.expert_bias is not None:
            scores = scores + self.expert_bias
        if self.groups and self.group_top_k:
            by_group = scores.unflatten(1, (self.groups, -1))
            scored = self.group_score_top_k or self.top_k // self.group_top_k
            group_scores = by_group.topk(scored).values.sum(2)
            best_groups = group_scores.topk(self.group_top_k).indices
            is_open = torch.zeros_like(group_scores).scatter(1, best_groups, 1)
            scores = by_group.where(is_open.unsqueeze(2) > 0, -torch.inf).flatten(1)
        return scores.topk(self.top_k).indices

    def _within_capacity(self, choices: Tensor, weights: Tensor, factor: float) -> Tensor:
        """Whether each choice finds room, if an expert takes `factor` times an even share."""
        tokens = len(choices)
        capacity = min(tokens, math.ceil(tokens * self.top_k / self.experts * factor))
        if self.drop_policy == "position":
            place_in_queue = self._one_hot(choices).cumsum(0).gather(1, choices)
            return place_in_queue <= capacity
        claims = weights.new_full((tokens, self.experts), -1).scatter(1, choices, weights)
        winners = claims.topk(capacity, 0).indices
        return torch.zeros_like(claims).scatter(0, winners, 1).gather(1, choices) > 0

    def _log_loads(self, context: ForwardContext, choices: Tensor, is_kept: Tensor | None) -> None:
        chosen = self._one_hot(choices).sum(0)
        kept = None
        if is_kept is not None:
            kept = self._one_hot(choices, is_kept.float()).sum(0)
        context.log_expert_loads(chosen, kept)

    def _add_losses(
        self, context: ForwardContext, logits: Tensor, scores: Tensor, choices: Tensor, samples: int
    ) -> None:
        """Add the z-loss and the balancing losses.

        A balancing loss is the sum over the experts of their share of the tokens times their mean
        score. The counts are summed over ranks, and each rank adds the term of its own scores.
        """
        if self.is_sigmoid:
            scores = _normalised(scores)
        if self.groups or self.expert_bias is not None:  # the losses go by the unsteered choice
            choices = scores.detach().topk(self.top_k).indices
        counts = self._one_hot(choices).unflatten(0, (-1, samples)).sum(0)  # [b, experts]
        mean_scores = scores.unflatten(0, (-1, samples)).mean(0)  # [b, experts]
        for label, weight in self.losses.items():
            if label == ROUTER_Z_LOSS:
                loss = logits.logsumexp(1).square()
            else:
                shares = _normalised(_loads(label, counts, context))
                loss = self.experts * (shares * mean_scores).sum(-1)
            context.add_loss(LOSS_PREFIX + label, loss, weight)

    def _one_hot(self, choices: Tensor, values: Tensor | int = 1) -> Tensor:
        """Spread choices [tokens, top_k] over [tokens, experts], with `values` at the chosen."""
        zeros = choices.new_zeros(len(choices), self.experts, dtype=torch.float32)
        return zeros.scatter(1, choices, values)


def _loads(label: str, counts: Tensor, context: ForwardContext) -> Tensor:
    """Each expert's tokens in each sample, in the step so far, or in the microbatch."""
    if label == SEQUENCE_BALANCE:
        return context.sum_counts(counts, over="sequence")
    if label == GLOBAL_BALANCE:
        return context.running_total(context.sum_counts(counts.sum(0), over="batch"))
    return context.sum_counts(counts.sum(0), over="sequence")


def _normalised(x: Tensor) -> Tensor:
    """Each row, divided by its sum."""
    return x / (x.sum(-1, keepdim=True) + 1e-20)
