"""QK-Clip: after each update, shrink the query and key weights of heads whose logits are too large.

A head whose largest logit over the step's batch was above the threshold gets the factor
threshold / logit. Its queries take that factor to the power alpha, and its keys take the rest.

Kimi Team, "Kimi K2: Open Agentic Intelligence" (2025), https://arxiv.org/abs/2507.20534
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor, nn

from megatron_lite.config.model import AttentionSpec, LatentAttentionSpec
from megatron_lite.messages import UserError, log
from megatron_lite.model.attention import Attention
from megatron_lite.model.context import LARGEST_LOGITS, Metric
from megatron_lite.model.gpt import GPTModel
from megatron_lite.model.mla import LatentAttention
from megatron_lite.parallel.parameters import Parameter
from megatron_lite.parallel.zero.store import ParameterStore

LOGGED_NAME = "max_attention_logit"

# Weights, each with a factor for every row of its unsharded matrix.
RowFactors = Iterator[tuple[Parameter, Tensor]]


class QkClipper:
    """Finds each head's largest attention logit over all ranks, for the log and for QK-Clip."""

    def __init__(self, model: GPTModel, store: ParameterStore) -> None:
        self._model = model
        self._store = store
        self._options = model.options.qk_clip
        mixers = [block.mixer for block in model.spec.blocks]
        specs = [x for x in mixers if isinstance(x, AttentionSpec | LatentAttentionSpec)]
        self._heads = max((spec.heads for spec in specs), default=1)
        self._attention = _attention_by_block(model)
        if self._options and any(isinstance(x, AttentionSpec) and x.qk_norm for x in specs):
            log.warning("--qk-clip cannot lower the logits, since the QK norm undoes its scaling")
        parts = self._attention.values()
        if self._options and any(not _key_weight(part).requires_grad for part in parts):
            log.warning("--qk-clip has no effect on frozen weights, and does not scale adapters")

    def clip(self, metrics: list[Metric], grad_norm: Tensor) -> list[Metric]:
        """Clip the weights that a step has just updated, unless its gradient overflowed.

        Returns the step's metrics, with the model's largest logit in place of the heads' own.
        """
        if not self._model.options.watches_logits:
            return metrics
        logits = self._largest([metric for metric in metrics if metric.name == LARGEST_LOGITS])
        if self._options:
            threshold = self._options.threshold
            factors = logits.new_full((), threshold) / logits.clamp(min=threshold)
            factors = factors.where(grad_norm.isfinite() & logits.isfinite(), 1)
            self._scale_weights(factors, self._options.alpha)
        others = [metric for metric in metrics if metric.name != LARGEST_LOGITS]
        return [*others, Metric(LOGGED_NAME, logits.max(), 0.0)]

    def _largest(self, metrics: list[Metric]) -> Tensor:
        """The largest logits over all microbatches and ranks, as [blocks, heads]."""
        groups = self._model.groups
        by_block = defaultdict(list)
        for metric in metrics:
            by_block[metric.layer].append(metric.value)

        # Inside attention, each context rank has a slice of its tensor rank's heads.
        own_heads = self._heads // (groups.tensor.size * groups.context.size)
        first = (groups.tensor.index * groups.context.size + groups.context.index) * own_heads
        shape = (self._model.spec.num_blocks, self._heads)
        table = torch.full(shape, -torch.inf, device=groups.device)
        for block, values in by_block.items():
            if block in self._attention and all(len(value) == own_heads for value in values):
                table[block, first : first + own_heads] = torch.stack(values).amax(0)
            elif self._options:
                raise UserError(
                    f"--qk-clip does not know the weights of the recipe's attention in layer "
                    f"{block}; derive that from Attention or LatentAttention, or remove the flag"
                )
            else:  # only the maximum of the table is logged, so any cell serves
                table[0, 0] = torch.cat([table[0, :1], *values]).max()
        groups.world.all_reduce_max(table).wait()
        return table

    def _scale_weights(self, factors: Tensor, alpha: float) -> None:
        """Scale the weights of this stage's attention by the heads' factors [blocks, heads]."""
        for block, attention in self._attention.items():
            if isinstance(attention, LatentAttention):
                scaled = _rows_of_latent_attention(attention, factors[block], alpha)
            else:
                scaled = _rows_of_attention(attention, factors[block], alpha)
            for weight, row_factors in scaled:
                if weight.requires_grad:
                    self._store.scale_rows(weight.spec.name, row_factors)


def _key_weight(attention: Attention | LatentAttention) -> Parameter:
    """The matrix that gives the heads' keys."""
    if isinstance(attention, LatentAttention):
        return attention.latent_up.weight
    return attention.qkv.weight


def _rows_of_attention(attention: Attention, factors: Tensor, alpha: float) -> RowFactors:
    """The heads of a query group share their keys, so all take the least of their factors."""
    weight = attention.qkv.weight
    query_rows, *gate_rows, key_rows, value_rows = weight.spec.sections
    groups = key_rows // attention.head_size
    by_group = factors.view(groups, -1).amin(1)
    queries = _repeated(by_group**alpha, query_rows // groups).flatten()
    keys = _repeated(by_group ** (1 - alpha), key_rows // groups).flatten()
    gates = factors.new_ones(sum(gate_rows))
    yield weight, torch.cat([queries, gates, keys, factors.new_ones(value_rows)])


def _rows_of_latent_attention(
    attention: LatentAttention, factors: Tensor, alpha: float
) -> RowFactors:
    """All heads share the rotated key, so the rotated queries take the whole factor."""
    unrotated_queries = _repeated(factors**alpha, attention.unrotated_size)
    rotated_queries = _repeated(factors, attention.rotated_size)
    query = attention.query
    if isinstance(query, nn.Sequential):
        query = query[-1]
    yield (
        cast(Parameter, query.weight),
        torch.cat([unrotated_queries, rotated_queries], 1).flatten(),
    )

    keys = _repeated(factors ** (1 - alpha), attention.unrotated_size)
    values = factors.new_ones(len(factors), attention.value_size)
    yield attention.latent_up.weight, torch.cat([keys, values], 1).flatten()


def _repeated(factors: Tensor, rows: int) -> Tensor:
    """Give each head's factor to all of its rows: [heads] -> [heads, rows]."""
    return factors.unsqueeze(1).expand(-1, rows)


def _attention_by_block(model: GPTModel) -> dict[int, Attention | LatentAttention]:
    """The attention of each of this stage's blocks that has exactly one of ours."""
    found = {}
    for number, block in model.blocks.items():
        modules = [x for x in block.modules() if isinstance(x, Attention | LatentAttention)]
        if len(modules) == 1:
            found[int(number)] = modules[0]
    return found
