"""Which experts each token goes to, with what weights, and the losses that keep them balanced.

A pass changes nothing: it tells the context its counts. So it may be recomputed or repeated.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.arguments.flags.experts import BALANCING_LOSSES, Z_LOSS
from megatron_lite.kernels.matmul import upcast
from megatron_lite.model.context import CHOSEN, KEPT, OWN, SO_FAR, ForwardContext
from megatron_lite.model.parts import LayerConfig
from megatron_lite.parallel.experts import Dispatcher
from megatron_lite.parallel.parameters import sharded_parameter
from megatron_lite.parallel.specs import replicated

DTYPES = {None: None, "fp32": torch.float32, "fp64": torch.float64}


class Router(nn.Module):
    expert_bias: Tensor | None

    def __init__(self, layer: LayerConfig, dispatcher: Dispatcher) -> None:
        super().__init__()
        architecture, routing = layer.architecture, layer._options.routing
        self.experts, self.topk = architecture.num_experts, architecture.moe_router_topk
        self.is_sigmoid = architecture.moe_router_score_function == "sigmoid"
        self.is_pre_softmax = architecture.moe_router_pre_softmax
        self.scale = architecture.moe_router_topk_scaling_factor
        self.groups = architecture.moe_router_num_groups
        self.group_topk = architecture.moe_router_group_topk
        self.capacity = routing.moe_expert_capacity_factor
        self.policy = routing.moe_token_drop_policy
        self.dtype, self.losses = DTYPES[routing.moe_router_dtype], routing.losses
        self.dispatcher, summed = dispatcher, layer.groups.sequence_parallel
        spec = replicated((self.experts, architecture.hidden_size), summed=summed)
        self.weight = sharded_parameter(spec, std=layer.init_std)
        spec = replicated((self.experts,), summed=summed)
        self.bias = sharded_parameter(spec) if architecture.add_bias_linear else None
        is_steered = architecture.moe_router_enable_expert_bias
        self.register_buffer("expert_bias", torch.zeros(self.experts) if is_steered else None)

    def forward(self, x: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor, Tensor | None]:
        """[s, b, h] -> choices, their weights, and under a capacity which stay: [s * b, k]"""
        logits = self._logits(x.flatten(0, 1))
        scores = logits.sigmoid() if self.is_sigmoid else logits.softmax(1)
        ranked = scores if self.is_sigmoid or self.is_pre_softmax else logits
        choices = self._choose(ranked.detach())
        weights = ranked.gather(1, choices)
        if ranked is logits:
            weights = weights.softmax(1)
        elif self.is_sigmoid and self.topk > 1:
            weights = _shares(weights)
        is_kept = self._within_capacity(choices, weights.detach()) if self.capacity > 0 else None
        if torch.is_grad_enabled():
            context._count(CHOSEN, self._by_expert(choices).sum(0))
            if is_kept is not None:
                context._count(KEPT, self._by_expert(choices, is_kept.float()).sum(0))
            self._add_losses(context, logits, scores, choices, x.shape[1])
        weights = weights if is_kept is None else weights * is_kept
        return choices, (weights * self.scale).float(), is_kept

    def _logits(self, x: Tensor) -> Tensor:
        dtype = self.dtype or x.dtype
        given = [upcast(each.to(dtype)) for each in (x, self.weight, self.bias) if each is not None]
        return F.linear(*given).to(dtype).to(torch.promote_types(dtype, torch.float32))

    def _choose(self, values: Tensor) -> Tensor:
        if self.expert_bias is not None:
            values = values + self.expert_bias
        if self.groups:
            values = values.unflatten(1, (self.groups, -1))
            merits = values.topk(self.topk // self.group_topk).values.sum(2)
            is_open = torch.zeros_like(merits).scatter(1, merits.topk(self.group_topk).indices, 1)
            values = values.where(is_open.unsqueeze(2) > 0, -torch.inf).flatten(1)
        return values.topk(self.topk).indices

    def _within_capacity(self, choices: Tensor, weights: Tensor) -> Tensor:
        tokens = len(choices)
        capacity = min(tokens, math.ceil(tokens * self.topk / self.experts * self.capacity))
        if self.policy == "position":
            return self._by_expert(choices).cumsum(0).gather(1, choices) <= capacity
        claims = weights.new_full((tokens, self.experts), -1).scatter(1, choices, weights)
        winners = claims.topk(capacity, 0).indices
        return torch.zeros_like(claims).scatter(0, winners, 1).gather(1, choices) > 0

    def _add_losses(
        self, context: ForwardContext, logits: Tensor, scores: Tensor, choices: Tensor, samples: int
    ) -> None:
        """Counts are summed over the ranks that share the tokens, and each adds its own scores."""
        scores = _shares(scores) if self.is_sigmoid else scores
        if self.groups or self.expert_bias is not None:
            choices = scores.detach().topk(self.topk).indices
        counts = self._by_expert(choices).unflatten(0, (-1, samples)).sum(0)  # [b, experts]
        means = scores.unflatten(0, (-1, samples)).mean(0)
        for label, weight in self.losses.items():
            if label == Z_LOSS:
                context._add_loss(OWN + label, logits.logsumexp(1).square(), weight)
                continue
            load = counts if label == BALANCING_LOSSES["seq_aux_loss"] else counts.sum(0)
            if label == BALANCING_LOSSES["global_aux_loss"]:
                load = self.dispatcher.sum_over_batch(load)
                earlier = context._inputs.so_far
                load = load if earlier is None else load + earlier
                context._count(SO_FAR, load)
            else:
                load = self.dispatcher.sum_over_sequence(load)
            context._add_loss(OWN + label, self.experts * (_shares(load) * means).sum(-1), weight)

    def _by_expert(self, choices: Tensor, values: Tensor | int = 1) -> Tensor:
        """[tokens, k] -> [tokens, experts]"""
        empty = choices.new_zeros(len(choices), self.experts, dtype=torch.float32)
        return empty.scatter(1, choices, values)


def _shares(x: Tensor) -> Tensor:
    return x / (x.sum(-1, keepdim=True) + 1e-20)
