"""A mixture of experts, in the place of a block's MLP."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.kernels.compiler import recomputed_on_cpu
from megatron_lite.kernels.grouped import grouped_linear, waits_for_device
from megatron_lite.model.context import ForwardContext
from megatron_lite.model.parts import MLP, LayerConfig, activate
from megatron_lite.model.router import Router
from megatron_lite.parallel import specs as shards
from megatron_lite.parallel.experts import Dispatcher
from megatron_lite.parallel.parameters import Parameter, sharded_parameter
from megatron_lite.parallel.specs import ParameterSpec
from megatron_lite.parallel.tensor.layers import Linear


class MixtureOfExperts(nn.Module):
    def __init__(self, layer: LayerConfig) -> None:
        super().__init__()
        architecture = layer.architecture
        self.dispatcher = Dispatcher.of(layer.groups, architecture.num_experts)
        self.router, self.experts = Router(layer, self.dispatcher), Experts(layer)
        width = architecture.moe_shared_expert_intermediate_size
        self.shared = MLP(layer, _width=width) if width else None
        self.shared_gate = None
        if architecture.moe_shared_expert_gate:
            self.shared_gate = Linear(architecture.hidden_size, 1, layer.groups, std=layer.init_std)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        y = self.dispatcher.apply(self.experts, x.flatten(0, 1), *self.router(x, context))
        if self.shared is None:
            return y.view(x.shape)
        gate = 1 if self.shared_gate is None else self.shared_gate(x).sigmoid()
        return y.view(x.shape) + self.shared(x) * gate


class Experts(nn.Module):
    """This rank's experts, or its shard of each. The shards' results add up to the whole."""

    fp8 = ""

    def __init__(self, layer: LayerConfig) -> None:
        super().__init__()
        architecture, groups = layer.architecture, layer.groups
        self.kind = architecture.activation
        hidden, inner = architecture.hidden_size, architecture.moe_ffn_hidden_size
        run, shard = divmod(groups.experts.index, groups.expert_shards)
        place, runs = (shard, groups.expert_shards), groups.experts.size // groups.expert_shards

        def stack(one: ParameterSpec, std: float = 0.0) -> Parameter:
            spec = shards.stacked(one, architecture.num_experts, run, runs)
            return sharded_parameter(spec, std=std)

        def linear(weight: ParameterSpec, rows: list[int], std: float) -> nn.Module:
            made = nn.Module()
            made.weight = stack(weight, std)
            has_bias = architecture.add_bias_linear
            made.register_parameter(
                "bias", stack(shards.split_rows(rows, (), *place)) if has_bias else None
            )
            return made

        rows = [inner] * (1 + architecture.is_gated)
        self.up: Any = linear(shards.split_rows(rows, (hidden,), *place), rows, layer.init_std)
        weight = shards.split_columns(hidden, inner, *place)
        self.down: Any = linear(weight, [hidden], layer.output_init_std)
        # A shard adds its own slice of the output's bias.
        width = hidden // groups.expert_shards
        self.padding = shard * width, hidden - (shard + 1) * width

    @property
    def is_grouped(self) -> bool:
        """Whether each product is one kernel for all experts, with no wait of the host."""
        return not any(waits_for_device(each.weight, self.fp8) for each in (self.up, self.down))

    def forward(self, x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        """x: [rows, h], sorted by expert. Weighed before `down`, its result need not be saved."""

        def weighed(inner: Tensor) -> Tensor:
            return (activate(inner, self.kind) * weights).to(inner.dtype)

        inner = grouped_linear(x, self.up.weight, ends, self.fp8)
        if self.up.bias is None:
            inner = recomputed_on_cpu(weighed, inner)
            return grouped_linear(inner, self.down.weight, ends, self.fp8)
        # By a product, since an index's backward pass would add in no fixed order on a GPU.
        numbers = torch.arange(x.shape[0], device=x.device).unsqueeze(1)
        is_own = ((numbers < ends) & (numbers >= F.pad(ends, (1, -1)))).to(x.dtype)
        inner = recomputed_on_cpu(weighed, inner + is_own @ self.up.bias)
        bias = (is_own * weights).to(x.dtype) @ F.pad(self.down.bias, self.padding)
        return grouped_linear(inner, self.down.weight, ends, self.fp8) + bias
