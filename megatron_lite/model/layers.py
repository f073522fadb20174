"""The layers of the Megatron paper, each holding this rank's shard of its weights."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.flags.model import Architecture
from megatron_lite.kernels.linear import VocabParallelLookup, column_linear, row_linear
from megatron_lite.kernels.loss import output_loss
from megatron_lite.layout import shards
from megatron_lite.parallel.tensor import TensorRegion
from megatron_lite.state.parameters import sharded_parameter


class ColumnParallelLinear(nn.Module):
    """Enters a tensor-parallel region. Each of `outputs` is split over the ranks on its own."""

    def __init__(
        self,
        inputs: int,
        outputs: Sequence[int],
        region: TensorRegion,
        *,
        bias: bool = True,
        std: float = 0.02,
    ) -> None:
        super().__init__()
        self.region = region
        place = region.group.index, region.group.size
        self.weight = sharded_parameter(shards.split_rows(outputs, (inputs,), *place), std=std)
        self.bias = sharded_parameter(shards.split_rows(outputs, (), *place)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return column_linear(x, self.weight, self.bias, self.region)  # [s, b, outputs / ranks]


class RowParallelLinear(nn.Module):
    """Leaves a tensor-parallel region."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        region: TensorRegion,
        *,
        bias: bool = True,
        std: float = 0.02,
    ) -> None:
        super().__init__()
        self.region = region
        place = region.group.index, region.group.size
        self.weight = sharded_parameter(shards.split_columns(outputs, inputs, *place), std=std)
        bias_spec = shards.replicated((outputs,), summed=region.sequence_parallel)
        self.bias = sharded_parameter(bias_spec) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return row_linear(x, self.weight, self.bias, self.region)  # [s / slices, b, outputs]


class VocabParallelEmbedding(nn.Module):
    """A table of tokens, split by rows: the input embedding, the output projection, or both."""

    def __init__(
        self,
        tokens: int,
        width: int,
        region: TensorRegion,
        *,
        pad_to: int = 128,
        std: float = 0.02,
        on_both_ends: bool = False,
    ) -> None:
        super().__init__()
        self.region = region
        spec = shards.split_vocabulary(tokens, width, pad_to, region.group.index, region.group.size)
        if on_both_ends:
            spec = replace(spec, replicated_over=("ends",), summed_over=("ends",))
        self.first_token = spec.boxes[0].start[0]
        self.weight = sharded_parameter(spec, std=std)

    def forward(self, tokens: Tensor) -> Tensor:
        return VocabParallelLookup.apply(self.weight, tokens, self.first_token, self.region)

    def loss(self, hidden: Tensor, labels: Tensor, token_weights: Tensor) -> Tensor:
        return output_loss(hidden, self.weight, labels, token_weights, self.region)


class PositionEmbedding(nn.Module):
    def __init__(self, positions: int, width: int, *, summed: bool, std: float) -> None:
        super().__init__()
        spec = shards.replicated((positions, width), summed=summed)
        self.weight = sharded_parameter(spec, std=std)

    def forward(self, positions: Tensor) -> Tensor:
        return VocabParallelLookup.apply(self.weight, positions, 0, TensorRegion())


class Norm(nn.Module):
    """LayerNorm or RMSNorm. `summed` says that each tensor rank sees only part of its input."""

    def __init__(self, width: int, architecture: Architecture, *, summed: bool) -> None:
        super().__init__()
        spec = shards.replicated((width,), summed=summed)
        self.epsilon = architecture.norm_epsilon
        self.zero_centered = architecture.apply_layernorm_1p
        self.weight = sharded_parameter(spec, mean=0.0 if self.zero_centered else 1.0)
        self.bias = sharded_parameter(spec) if architecture.normalization == "LayerNorm" else None

    def forward(self, x: Tensor) -> Tensor:
        weight: Tensor = self.weight
        bias, y = self.bias, x
        # In half precision, 1 + weight would lose the digits that storing it so is meant to keep,
        # and CPUs would add up the parameters' gradients in that precision.
        if self.zero_centered or x.is_cpu:
            y, weight = x.float(), weight.float() + self.zero_centered
        if bias is None:
            return torch.rms_norm(y, weight.shape, weight, self.epsilon).to(x.dtype)
        return F.layer_norm(y, weight.shape, weight, bias.to(y.dtype), self.epsilon).to(x.dtype)
