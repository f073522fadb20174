"""A learned scale on the stream, and the first embedding added at each layer, as in nanochat."""

from torch import nn

from megatron_lite.api import Block, Recipe


class BlockWithFirstEmbedding(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.block = layer.make("block", Block)
        self.is_first = layer.number == 0
        self.stream_scale = layer.parameter(1, mean=1.1)
        self.embedding_scale = layer.parameter(1, mean=0.1)
        if not self.is_first:
            layer.receive("embedding", source=0)

    def forward(self, x, context):
        embedding = x if self.is_first else context.received("embedding")
        context.send("embedding", embedding)
        return context.call(self.block, self.stream_scale * x + self.embedding_scale * embedding)


recipe = Recipe(block=BlockWithFirstEmbedding)
