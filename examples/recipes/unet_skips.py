"""U-net skips: each block of the second half also reads its mirror image in the first half.

Ronneberger et al., "U-Net" (2015), https://arxiv.org/abs/1505.04597, in the form that
modded-nanogpt gave it. The skips cross pipeline stages along with the residual stream.
"""

from torch import nn

from megatron_lite.api import Block, Recipe


class UNetBlock(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.block = layer.make("block", Block)  # the usual one, or an earlier recipe's
        mirror = layer.architecture.num_layers - 1 - layer.number
        self.has_skip = 0 <= mirror < layer.number
        if self.has_skip:
            layer.receive("skip", source=mirror)
            self.skip_weight = layer.parameter(1, mean=1.0)

    def forward(self, x, context):
        if self.has_skip:
            x = x + self.skip_weight * context.received("skip")
        x = context.call(self.block, x)
        context.send("skip", x)  # it is kept only if a later layer receives it
        return x


recipe = Recipe(block=UNetBlock)
