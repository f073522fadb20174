"""The tensors that a recurrence takes for each token, and the groups in which heads share some."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Inputs(NamedTuple):
    """A recurrence's inputs, or their gradients. The shapes are those outside the kernels."""

    q: Tensor  # [s, b, groups, dk]
    k: Tensor  # [s, b, groups, dk]
    v: Tensor  # [s, b, heads, dv]
    log_decay: Tensor  # [s, b, heads]
    beta: Tensor | None = None  # [s, b, heads] for the delta rule, and None for linear attention

    def tensors(self) -> list[Tensor]:
        """List the four or five tensors."""
        return [x for x in self if x is not None]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Inputs":
        """Apply a function to each tensor."""
        return Inputs(*(function(x) for x in self.tensors()))

    def state_shape(self) -> tuple[int, int, int, int]:
        """Return [b, heads, dk, dv]."""
        _, b, heads, dv = self.v.shape
        return b, heads, self.k.shape[3], dv


def for_each_head(x: Tensor, heads: int) -> Tensor:
    """Repeat the groups in dimension 2, so that each head has its own copy."""
    if x.shape[2] == heads:
        return x
    return x.repeat_interleave(heads // x.shape[2], 2)


def sum_over_group(grad: Tensor, groups: int) -> Tensor:
    """Add up the gradients of the copies that `for_each_head` made."""
    if grad.shape[2] == groups:
        return grad
    return grad.unflatten(2, (groups, -1)).sum(3)
