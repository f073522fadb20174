"""A short causal convolution before each MLP, which mixes each feature over the last few tokens.

Allen-Zhu, "Physics of Language Models: Part 4.1" (2025), calls it a Canon layer.
"""

from torch import nn

from megatron_lite.api import Recipe, usual_mlp

EARLIER_TOKENS = 3


class ConvolvedMLP(nn.Module):
    def __init__(self, layer):
        super().__init__()
        hidden = layer.architecture.hidden_size
        self.taps = nn.ParameterList(
            layer.parameter(hidden, std=0.1) for _ in range(EARLIER_TOKENS)
        )
        self.mlp = layer.make("mlp", usual_mlp)  # the usual one, or an earlier recipe's

    def forward(self, x, context):  # [s, b, hidden]
        # These are zero before a document's start, and in generation they come from the cache.
        earlier = context.earlier_tokens(x, EARLIER_TOKENS)
        for tap, shifted in zip(self.taps, earlier, strict=True):
            x = x + tap * shifted
        return context.call(self.mlp, x)


recipe = Recipe(mlp=ConvolvedMLP)
