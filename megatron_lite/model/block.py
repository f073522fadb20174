"""The transformer block, and the one compiled function through which every block runs."""

from collections.abc import Callable

from torch import Tensor, nn

from megatron_lite.config.model import (
    AttentionSpec,
    GatedDeltaNetSpec,
    LatentAttentionSpec,
    Mamba2Spec,
    MLPSpec,
    MoESpec,
)
from megatron_lite.kernels.compiler import compiled, saved_sum
from megatron_lite.kernels.recomputation import dropping_results
from megatron_lite.messages import UserError, require
from megatron_lite.model.attention import Attention
from megatron_lite.model.context import BlockInputs, ForwardContext, Metric
from megatron_lite.model.gated_delta_net import GatedDeltaNet
from megatron_lite.model.layer import LayerConfig
from megatron_lite.model.mamba import Mamba2
from megatron_lite.model.mla import LatentAttention
from megatron_lite.model.mlp import MLP
from megatron_lite.model.moe import MixtureOfExperts
from megatron_lite.model.norm import Norm
from megatron_lite.model.recipe import AfterBlock

# The class that each kind of record builds.
PART_CLASSES: dict[type, Callable[[LayerConfig], nn.Module]] = {
    AttentionSpec: Attention,
    LatentAttentionSpec: LatentAttention,
    GatedDeltaNetSpec: GatedDeltaNet,
    Mamba2Spec: Mamba2,
    MLPSpec: MLP,
    MoESpec: MixtureOfExperts,
}


def usual_attention(layer: LayerConfig) -> nn.Module:
    """Build the token mixer that the layer's spec names: attention, or a recurrent layer."""
    if layer.spec.mixer is None:
        raise UserError(f"layer {layer.number} has no token mixer; check layer.spec.mixer first")
    return PART_CLASSES[type(layer.spec.mixer)](layer)


def usual_mlp(layer: LayerConfig) -> nn.Module:
    """Build the feed-forward part that the layer's spec names: an MLP, or a mixture of experts."""
    if layer.spec.feed_forward is None:
        raise UserError(f"layer {layer.number} has no MLP; check layer.spec.feed_forward first")
    return PART_CLASSES[type(layer.spec.feed_forward)](layer)


class Block(nn.Module):
    """One transformer layer: attention and then an MLP, each added to the residual stream.

    In a hybrid, `attention` may be a recurrent layer, and a block may lack one of its branches.
    """

    takes_context = True

    def __init__(self, layer: LayerConfig) -> None:
        super().__init__()
        self.has_attention = layer.spec.mixer is not None
        self.has_mlp = layer.spec.feed_forward is not None
        # `make` builds the part that a user's recipe gives, or else the one that it is handed.
        if self.has_attention:
            self.attention_norm = _norm(layer, "before")
            self.attention = layer.make("attention", usual_attention)
            self.attention_post_norm = _norm(layer, "after")
        if self.has_mlp:
            self.mlp_norm = _norm(layer, "before")
            self.mlp = layer.make("mlp", usual_mlp)
            self.mlp_post_norm = _norm(layer, "after")

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        if self.has_attention:
            x = saved_sum(x, self.attention_branch(x, context))  # x + the branch
        if self.has_mlp:
            x = x + self.mlp_branch(x, context)
        return x

    @property
    def branches(self) -> list[Callable[[Tensor, ForwardContext], Tensor]]:
        """The branches that this block has, in order, for a recipe that joins them otherwise."""
        branches: list[Callable[[Tensor, ForwardContext], Tensor]] = []
        if self.has_attention:
            branches.append(self.attention_branch)
        if self.has_mlp:
            branches.append(self.mlp_branch)
        return branches

    def attention_branch(self, x: Tensor, context: ForwardContext) -> Tensor:
        """What attention adds to the residual stream x."""
        y = self.attention(self.attention_norm(x), context=context)
        return context.dropout(self.attention_post_norm(y))

    def mlp_branch(self, x: Tensor, context: ForwardContext) -> Tensor:
        """What the MLP adds to the residual stream x."""
        y = self.mlp(self.mlp_norm(x), context=context)
        return context.dropout(self.mlp_post_norm(y))


def _norm(layer: LayerConfig, place: str) -> nn.Module:
    """The norm "before" or "after" a part, or an identity if the layer has none there."""
    if layer.spec.norm_placement in (place, "both"):
        return layer.make("norm", Norm)
    return nn.Identity()


def run_block(
    block: nn.Module, x: Tensor, inputs: BlockInputs, after_block: AfterBlock | None = None
) -> tuple[Tensor, list[Metric], dict[str, Tensor]]:
    """Run one block, and then a recipe's hook. Returns its output, its metrics and what it sent."""
    context = ForwardContext(inputs)
    with dropping_results(inputs.recomputes_parts):
        y = context.call(block, x)
    if after_block is not None:
        result = after_block(y, context)
        require(result is None, "the result of after_block", result, "None; a block may change x")
    return y, context.metrics, context.sent


run_compiled_block = compiled(run_block)  # one graph serves all blocks that are built alike
