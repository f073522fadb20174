"""Finding tokens' rows in one shard of an embedding table, and adding to those rows' gradients."""

from torch import Tensor

from megatron_lite.kernels.gradients import current


def local_rows(ids: Tensor, row_count: int) -> tuple[Tensor, Tensor]:
    """Map ids to rows of a table's shard. Returns the rows, and which ids lie outside the shard.

    `ids` count from the shard's first row. An id outside it gets some row too, whose value the
    caller must mask. Such ids are spread over the shard, because a GPU adds to any one row of the
    gradient a term at a time.
    """
    rows = ids % row_count
    return rows, rows != ids


def add_rows(main_grad: Tensor, rows: Tensor, values: Tensor) -> None:
    """Do main_grad[rows] += values, by whichever operator is deterministic on the device."""
    total = current(main_grad)
    if total.is_cuda:
        total.index_put_((rows,), values, accumulate=True)
    else:
        total.index_add_(0, rows.int(), values)  # int64 rows would sort the whole table
