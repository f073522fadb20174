"""Context parallelism: each rank holds a slice of the sequence, but for attention.

There, an all-to-all gives it the whole sequence for a slice of the heads, and another undoes that.
So the causal work is balanced, and attention needs no kernel of its own.
"""

from typing import Any

import torch
from torch import Tensor

from megatron_lite.parallel.collectives import Group

# A compiled graph can hold a size but not a process group.
_BY_SIZE: dict[int, Group] = {}


class ContextRegion:
    def __init__(self, group: Group) -> None:
        self.size = group.size
        if group.handle is not None:
            _BY_SIZE[group.size] = group

    def enter(self, x: Tensor) -> Tensor:
        """[s / ranks, b, heads, d] -> [s, b, heads / ranks, d]"""
        if self.size == 1:
            return x
        return _all_to_all(x.unflatten(2, (self.size, -1)).movedim(2, 0)).flatten(0, 1)

    def leave(self, x: Tensor) -> Tensor:
        """[s, b, heads / ranks, d] -> [s / ranks, b, heads, d]"""
        if self.size == 1:
            return x
        return _all_to_all(x.unflatten(0, (self.size, -1))).movedim(0, 2).flatten(2, 3)


@torch.library.custom_op("megatron_lite::all_to_all", mutates_args=())
def _all_to_all(x: Tensor) -> Tensor:
    output = x.new_empty(x.shape)
    _BY_SIZE[len(x)].all_to_all(output, x.contiguous()).wait()
    return output


def _backward(_: Any, grad: Tensor) -> Tensor:
    return _all_to_all(grad)


_all_to_all.register_fake(lambda x: x.new_empty(x.shape))
_all_to_all.register_autograd(_backward)
