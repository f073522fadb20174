"""The embedding lookup in a table whose rows are split over the tensor ranks.

Each rank looks up the tokens whose rows it holds, and gives zeros for the others. Then g sums the
ranks' results (Shoeybi et al., section 3, https://arxiv.org/abs/1909.08053).
"""

from typing import Any

import torch
from torch import Tensor

from megatron_lite.kernels.embedding import add_rows, local_rows
from megatron_lite.kernels.gradients import is_ordinary
from megatron_lite.parallel.parameters import Parameter
from megatron_lite.parallel.tensor.region import TensorRegion


def vocab_parallel_lookup(
    weight: Parameter, ids: Tensor, first_id: int, region: TensorRegion
) -> Tensor:
    """Look up ids [s, b] -> [s / t, b, h], where this rank's first row is that of `first_id`.

    The backward pass adds the table's gradient in fp32 to `weight.main_grad`.
    """
    if is_ordinary(weight):
        return weight[ids]
    return _VocabParallelLookup.apply(weight, ids, first_id, region)


class _VocabParallelLookup(torch.autograd.Function):
    """The forward and backward passes of `vocab_parallel_lookup`."""

    @staticmethod
    def forward(
        ctx: Any, weight: Parameter, ids: Tensor, first_id: int, region: TensorRegion
    ) -> Tensor:
        if region.group.size > 1:
            rows, is_remote = local_rows(ids - first_id, len(weight))
        else:
            rows = ids
            is_remote = None
        ctx.save_for_backward(rows, is_remote)
        ctx.weight = weight
        ctx.region = region
        partial_embeddings = _zero_remote(weight[rows], is_remote)
        return region.g_forward(partial_embeddings).wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        rows, is_remote = ctx.saved_tensors
        grad = ctx.region.g_backward(grad).wait()
        grad = _zero_remote(grad, is_remote)
        add_rows(ctx.weight.main_grad, rows.flatten(), grad.flatten(0, -2).float())
        return None, None, None, None


def _zero_remote(x: Tensor, is_remote: Tensor | None) -> Tensor:
    """Zero the vectors of the tokens whose rows another rank holds."""
    if is_remote is None:
        return x
    return x.masked_fill(is_remote.unsqueeze(-1), 0)
