"""Multi-token prediction (MTP): further blocks, each trained to predict one more token ahead.

DeepSeek-AI, "DeepSeek-V3" (2024), https://arxiv.org/abs/2412.19437, section 2.2
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.model.context import ForwardContext
from megatron_lite.model.contract import RecipeBlock
from megatron_lite.model.forward_pass import ForwardPass
from megatron_lite.model.layer import LayerConfig
from megatron_lite.model.norm import Norm
from megatron_lite.parallel.tensor.layers import Linear

MTP_LOSS = "objective/mtp_loss"  # the name of each depth's metric


class MTPModule(nn.Module):
    """One depth of MTP: it joins the last activations with a later token, and runs a block.

    In a hybrid a depth may have several blocks, each in a module of its own. The first of them
    then joins, and the last has the final norm.
    """

    takes_context = True

    def __init__(self, layer: LayerConfig) -> None:
        super().__init__()
        hidden = layer.model.hidden_size
        depth = next(blocks for blocks in layer.model.mtp_depths if layer.number in blocks)
        self.begins_depth = layer.number == depth[0]
        self.ends_depth = layer.number == depth[-1]
        if self.begins_depth:
            self.hidden_norm = layer.make("norm", Norm)
            self.embedding_norm = layer.make("norm", Norm)
            self.join = Linear(2 * hidden, hidden, layer.groups, std=layer.init_std)
        self.streams = layer.recipe.streams
        self.block = layer.make("block", RecipeBlock)
        if self.ends_depth:
            self.final_norm = layer.make("norm", Norm)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        if self.begins_depth:
            x = self._join_later_token(x, context)
        if self.streams == 1:
            x = context.call(self.block, x)
        else:  # a recipe's block takes several streams
            x = context.call(self.block, torch.stack([x] * self.streams, 2)).sum(2)
        if self.ends_depth:
            x = context.call(self.final_norm, x)
        return x

    def _join_later_token(self, x: Tensor, context: ForwardContext) -> Tensor:
        embeddings = context.later_embeddings
        if embeddings is None:  # a trial or an estimate has no tokens
            embeddings = x
        hidden = context.call(self.hidden_norm, x)
        embeddings = context.call(self.embedding_norm, embeddings)
        return self.join(torch.cat([embeddings, hidden], -1))


class MTPLoss:
    """The objective of MTP: the mean of its depths' losses, times `weight`.

    It adds to the gradient and not to the value, so the logged loss stays the next token's.
    """

    def __init__(self, depths: list[range], weight: float) -> None:
        self.depths = depths  # the numbers of each one's MTP modules
        self.depth_weight = weight / len(depths)

    def __call__(self, hidden: Tensor, forward: ForwardPass) -> Tensor | None:
        if not torch.is_grad_enabled():
            return None
        terms = []
        for depth, layers in enumerate(self.depths, 1):
            embeddings = forward.embed(_shifted(forward.batch.tokens, depth), depth)
            hidden = forward.run_blocks(layers, hidden, embeddings)
            loss = self._loss_of_depth(hidden, forward, depth, layers[-1])
            terms.append(loss - loss.detach())
        return sum(terms[1:], terms[0])

    def _loss_of_depth(
        self, hidden: Tensor, forward: ForwardPass, depth: int, layer: int
    ) -> Tensor:
        """The weighted cross-entropy of the labels that stand `depth` positions later."""
        batch = forward.batch
        weight = batch.weight * forward.groups.sequence_slices * self.depth_weight
        if batch.mtp_weights is None:  # the mean over this microbatch's labels
            is_counted = _shifted(batch.token_weights.sign(), depth)
            token_weights = is_counted * (weight / is_counted.sum().clamp(min=1))
        else:
            token_weights = batch.mtp_weights[depth - 1] * self.depth_weight
        loss, _ = forward.cross_entropy(hidden, _shifted(batch.labels, depth), token_weights)
        mean = loss.detach() * (forward.groups.context.size / weight)
        forward.log_metric(MTP_LOSS, mean, layer)
        return loss


def _shifted(x: Tensor, places: int) -> Tensor:
    """Move the rows of x [s, b] so many positions earlier, and fill the end with zeros."""
    return F.pad(x[places:], (0, 0, 0, min(places, len(x))))
