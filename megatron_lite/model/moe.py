"""A mixture of experts (MoE), in the place of a block's MLP.

Dai et al., "DeepSeekMoE" (2024), https://arxiv.org/abs/2401.06066: shared and routed experts
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.config.model import MoESpec
from megatron_lite.kernels.compiler import recomputed_on_cpu
from megatron_lite.kernels.grouped import grouped_linear, waits_for_device
from megatron_lite.kernels.recomputation import recomputed_with_result
from megatron_lite.messages import UserError
from megatron_lite.model.context import ForwardContext
from megatron_lite.model.layer import LayerConfig
from megatron_lite.model.mlp import MLP, activate, up_widths
from megatron_lite.model.router import Router
from megatron_lite.parallel import specs
from megatron_lite.parallel.experts import Dispatcher
from megatron_lite.parallel.parameters import Parameter, sharded_parameter
from megatron_lite.parallel.tensor.layers import Linear


class MixtureOfExperts(nn.Module):
    """Sends each token to the experts that the router chooses, and to any shared expert."""

    takes_context = True

    def __init__(self, layer: LayerConfig) -> None:
        super().__init__()
        spec = layer.spec.feed_forward
        if not isinstance(spec, MoESpec):
            raise UserError(f"layer {layer.number} has no experts; use MLP")
        self.dispatcher = Dispatcher.of(layer.groups, spec.experts)
        self.router = Router(layer, spec)
        self.experts = Experts(layer, spec)
        self.latent_down: nn.Module = nn.Identity()
        self.latent_up: nn.Module = nn.Identity()
        if spec.latent_size:
            hidden = layer.model.hidden_size
            latent = spec.latent_size
            bias = spec.latent_bias
            self.latent_down = LatentProjection(layer, hidden, latent, bias, layer.init_std)
            self.latent_up = LatentProjection(layer, latent, hidden, bias, layer.output_init_std)
        self.shared = None
        if spec.shared:
            self.shared = MLP(layer, spec=spec.shared)
        self.shared_gate = None
        if spec.shared_gate:
            self.shared_gate = Linear(layer.model.hidden_size, 1, layer.groups, std=layer.init_std)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        inputs = self.latent_down(x)  # [s, b, h or the latent size]
        tokens = inputs.flatten(0, 1)
        choices, weights, is_kept = self.router(x, context)
        y = self.dispatcher.apply(self.experts, tokens, choices, weights, is_kept)
        y = self.latent_up(y.view(inputs.shape))
        if self.shared is None:
            return y
        if self.shared_gate is None:
            return y + context.call(self.shared, x)
        gate = self.shared_gate(x).sigmoid()
        return y + context.call(self.shared, x) * gate


class LatentProjection(Linear):
    """A projection to or from the width at which latent experts work, and their tokens travel."""

    def __init__(
        self, layer: LayerConfig, inputs: int, outputs: int, bias: bool, std: float
    ) -> None:
        super().__init__(inputs, outputs, layer.groups, std=std)
        self.bias = layer.parameter(outputs) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x)
        if self.bias is None:
            return y
        return y + self.bias


class StackedLinear(nn.Module):
    """The weights and biases of one linear layer of each expert, stacked along a first axis."""

    def __init__(self, weight: Parameter, bias: Parameter | None) -> None:
        super().__init__()
        self.weight = weight
        self.bias = bias


class Experts(nn.Module):
    """This rank's routed experts, or its shard of each. The shards' results add up."""

    fp8 = ""  # the mode of its matmuls, which the model sets
    recomputes_activation = False  # in the backward pass; the model sets this too

    def __init__(self, layer: LayerConfig, moe: MoESpec) -> None:
        super().__init__()
        hidden = moe.latent_size or layer.model.hidden_size
        # Neighbouring ranks share each expert, and each set of neighbours has its own experts.
        shards = layer.groups.expert_shards
        sets = layer.groups.experts.size // shards
        own_set, own_shard = divmod(layer.groups.experts.index, shards)

        def stacked(one_expert: specs.ParameterSpec, std: float = 0.0) -> Parameter:
            return sharded_parameter(specs.stacked(one_expert, moe.experts, own_set, sets), std=std)

        def bias(widths: list[int]) -> Parameter | None:
            if not moe.expert.bias:
                return None
            return stacked(specs.split_rows(widths, (), own_shard, shards))

        self.spec = moe.expert
        widths = up_widths(moe.expert)
        up = specs.split_rows(widths, (hidden,), own_shard, shards)
        self.up = StackedLinear(stacked(up, layer.init_std), bias(widths))
        down = specs.split_columns(hidden, moe.expert.width, own_shard, shards)
        down_std = layer.output_init_std
        if moe.latent_size and not down_std:  # of two zero matrices in a row, neither would learn
            down_std = layer.init_std
        self.down = StackedLinear(stacked(down, down_std), bias([hidden]))
        # A shard adds its own slice of the output's bias, with zeros before and after it.
        bias_width = hidden // shards
        self.bias_padding = own_shard * bias_width, hidden - (own_shard + 1) * bias_width

    @property
    def is_grouped(self) -> bool:
        """Whether each matmul is one kernel for all experts, for which the host does not wait."""
        return not any(waits_for_device(each.weight, self.fp8) for each in (self.up, self.down))

    def forward(self, x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        """Run the rows of x [rows, h], which are sorted by expert and end at `ends`.

        The router's `weights` apply before the projection down, whose result need not be saved.
        """

        def activate_and_weigh(inner: Tensor) -> Tensor:
            return (activate(inner, self.spec) * weights).to(inner.dtype)

        recomputing = recomputed_with_result if self.recomputes_activation else recomputed_on_cpu
        inner = grouped_linear(x, self.up.weight, ends, self.fp8)
        if self.up.bias is None or self.down.bias is None:
            inner = recomputing(activate_and_weigh, inner)
            return grouped_linear(inner, self.down.weight, ends, self.fp8)

        # Biases are picked by a matmul, since an index's backward pass adds in no fixed order.
        rows = torch.arange(x.shape[0], device=x.device).unsqueeze(1)
        starts = F.pad(ends, (1, -1))
        one_hot = ((rows < ends) & (rows >= starts)).to(x.dtype)  # [rows, experts]
        inner = recomputing(activate_and_weigh, inner + one_hot @ self.up.bias)
        bias = (one_hot * weights).to(x.dtype) @ F.pad(self.down.bias, self.bias_padding)
        return grouped_linear(inner, self.down.weight, ends, self.fp8) + bias
