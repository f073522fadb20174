"""The short causal convolution that a recurrent layer applies to its inputs."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor, nn

from megatron_lite.model.context import ForwardContext
from megatron_lite.model.layer import LayerConfig


class ShortConvolution(nn.Module):
    """Mixes each feature over the last `size` tokens of its document, and returns fp32.

    The features are those of a column-parallel layer with the outputs `widths`.
    """

    takes_context = True

    def __init__(self, layer: LayerConfig, widths: Sequence[int], size: int, *, bias: bool) -> None:
        super().__init__()
        bound = size**-0.5  # as in torch's Conv1d
        init = partial(nn.init.uniform_, a=-bound, b=bound)
        # With Conv1d's three dimensions, the taps are no matrix to Muon.
        self.weight = layer.parameter(widths, 1, size, split=True, init=init)
        self.bias = None
        if bias:
            self.bias = layer.parameter(widths, split=True, init=init)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        *earlier_taps, own_tap = self.weight.squeeze(1).T.contiguous().float()  # the oldest first
        y = own_tap * x
        if earlier_taps:
            earlier = context.earlier_tokens(x, len(earlier_taps))  # the nearest first
            for tap, shifted in zip(reversed(earlier_taps), earlier, strict=True):
                y = y + tap * shifted
        if self.bias is not None:
            y = y + self.bias
        return y
