"""Value embeddings: every second layer adds a learned vector for each token to its values.

Zhou et al., "Value Residual Learning" (2024), https://arxiv.org/abs/2410.17897, in the form that
modded-nanogpt gave it.
"""

from megatron_lite.api import Attention, Recipe, Table


class AttentionWithValueEmbeddings(Attention):
    def __init__(self, layer):
        super().__init__(layer)
        groups = layer.architecture.num_query_groups
        # Both are split over the tensor ranks, as the heads of the values are.
        self.table = Table(layer, groups * layer.architecture.kv_channels, on_heads=True)
        self.gain = layer.parameter(groups, mean=1.0, split=True)

    def forward(self, x, context):  # [s, b, hidden]
        heads = self.project_qkv(x)  # q, k and v are each [s, b, heads or groups, d]
        embeddings = self.table(context.tokens).view_as(heads.v)
        v = heads.v + self.gain.unsqueeze(1) * embeddings
        return self.attend_heads(heads._replace(v=v), context)


def every_second_layer(layer):
    if layer.number % 2 == 1 and layer.spec.attention:  # in a hybrid, some layers are recurrent
        return AttentionWithValueEmbeddings(layer)
    return None  # the usual attention


recipe = Recipe(attention=every_second_layer)
