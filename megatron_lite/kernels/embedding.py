"""Finding tokens' rows in one shard of an embedding table, and adding to those rows' gradients."""

from typing import Any

import torch
from torch import Tensor

from megatron_lite.kernels.gradients import current
from megatron_lite.kernels.operators import opaque, traced


def local_rows(ids: Tensor, row_count: int) -> tuple[Tensor, Tensor]:
    """Map ids to rows of a table's shard. Returns the rows, and which ids lie outside the shard.

    `ids` count from the shard's first row. An id outside it gets some row too, whose value the
    caller must mask. Such ids are spread over the shard, because a GPU adds to any one row of the
    gradient a term at a time.
    """
    rows = ids % row_count
    return rows, rows != ids


def add_rows(main_grad: Tensor, rows: Tensor, values: Tensor) -> None:
    """Do main_grad[rows] += values, as a term of this step's gradient."""
    _add_in_fixed_order(current(main_grad), rows, values)


def _add_in_fixed_order(total: Tensor, rows: Tensor, values: Tensor) -> None:
    """Do total[rows] += values, by whichever operator is deterministic on the device."""
    if total.is_cuda:
        total.index_put_((rows,), values, accumulate=True)
    else:
        total.index_add_(0, rows.int(), values)  # int64 rows would sort the whole table


@traced
def table_lookup(table: Tensor, ids: Tensor) -> Tensor:
    """Return table[ids], for use inside a block. The compiler's own gradient has no fixed order."""
    return _TableLookup.apply(table, ids)


class _TableLookup(torch.autograd.Function):
    """The forward and backward passes of `table_lookup`."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.row_count = len(table)
        return table[ids]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (ids,) = ctx.saved_tensors
        return _table_gradient(grad, ids, ctx.row_count), None


def _fake_table_gradient(grad: Tensor, ids: Tensor, row_count: int) -> Tensor:
    return grad.new_empty(row_count, grad.shape[-1])


@opaque(_fake_table_gradient)
def _table_gradient(grad: Tensor, ids: Tensor, row_count: int) -> Tensor:
    """Sum the gradients of each id's uses, in fp32."""
    total = grad.new_zeros(row_count, grad.shape[-1], dtype=torch.float32)
    _add_in_fixed_order(total, ids.flatten(), grad.reshape(-1, grad.shape[-1]).float())
    return total.to(grad.dtype)
