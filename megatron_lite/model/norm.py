"""LayerNorm and RMSNorm, of the residual stream or of attention's queries and keys."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.config.model import NormSpec
from megatron_lite.kernels.compiler import recomputed_on_cpu
from megatron_lite.messages import require_counts
from megatron_lite.model.layer import LayerConfig
from megatron_lite.parallel.parameters import sharded_parameter
from megatron_lite.parallel.specs import split_rows
from megatron_lite.parallel.tensor.region import TensorRegion, f, g


class Norm(nn.Module):
    """The layer's LayerNorm or RMSNorm, over the hidden size, each head, or a given width."""

    def __init__(
        self,
        layer: LayerConfig,
        *,
        of_heads: bool = False,
        width: int | None = None,
        spec: NormSpec | None = None,
    ) -> None:
        super().__init__()
        if spec is None:
            spec = layer.spec.norm
        if width is None:
            width = layer.architecture.kv_channels if of_heads else layer.model.hidden_size
        require_counts(width=width)
        self.epsilon = spec.epsilon
        self.zero_centered = spec.zero_centered
        self.initial_weight = 0.0 if spec.zero_centered else 1.0
        self.weight = layer.parameter(width, mean=self.initial_weight, on_heads=of_heads)
        self.bias = None
        if spec.kind == "LayerNorm":
            self.bias = layer.parameter(width, on_heads=of_heads)

    def forward(self, x: Tensor) -> Tensor:
        return recomputed_on_cpu(self._normalise, x)

    def _normalise(self, x: Tensor) -> Tensor:
        dtype = x.dtype
        scale: Tensor = self.weight
        # In half precision, 1 + weight would lose the digits that storing it so is meant to keep,
        # and CPUs would add up the parameters' gradients in that precision.
        if self.zero_centered or x.is_cpu:
            x = x.float()
            scale = self._fp32_scale()
        if self.bias is None:
            return torch.rms_norm(x, scale.shape, scale, self.epsilon).to(dtype)
        return F.layer_norm(x, scale.shape, scale, self.bias.to(x.dtype), self.epsilon).to(dtype)

    def _fp32_scale(self) -> Tensor:
        if self.zero_centered:
            return self.weight.float() + 1
        return self.weight.float()


class NormAcrossHeads(Norm):
    """RMSNorm over all of a token's heads together, as in OLMo 2. Each tensor rank has some."""

    def __init__(self, layer: LayerConfig, width: int) -> None:
        super().__init__(layer, width=width)
        groups = layer.groups
        own_heads = split_rows([width], (), groups.tensor_rank, groups.tensor_size)
        self.weight = sharded_parameter(own_heads, mean=self.initial_weight)
        self.width = width
        self.region = TensorRegion(groups.tensor)

    def forward(self, x: Tensor) -> Tensor:
        features = x.flatten(2).float()  # [s, b, this rank's heads * d]
        own_squares = features.square().sum(2, keepdim=True)
        # g sums over the ranks, and f sums the gradient of that sum.
        mean_square = f(g(own_squares, self.region), self.region) / self.width
        y = features * (mean_square + self.epsilon).rsqrt() * self._fp32_scale()
        return y.to(x.dtype).view(x.shape)
