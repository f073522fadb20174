"""Parameters that know their place in the global model, and views of them by global name."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from megatron_lite.layout.shards import Box, ShardSpec, replicated


@dataclass(frozen=True)
class Piece:
    """One box of a global tensor, and the memory on this rank that holds it."""

    name: str
    global_shape: tuple[int, ...]
    box: Box
    tensor: Tensor


def sharded_parameter(spec: ShardSpec, *, mean: float = 0.0, std: float = 0.0) -> nn.Parameter:
    """A parameter with no values yet; `initial_tensor` draws them from N(mean, std)."""
    parameter: Any = nn.Parameter(torch.empty(spec.local_shape))
    parameter.spec, parameter.distribution = spec, (mean, std)
    parameter.main_grad = None  # its place in an fp32 bucket, once it is being trained
    return parameter


def draw_now(layer: nn.Module) -> None:
    """Give a layer its values as torch's layers get theirs: from torch's own generator."""
    parameter: Any
    for parameter in layer.parameters():
        whole = torch.empty(parameter.spec.global_shape).normal_(*parameter.distribution)
        for piece in pieces_of("", parameter.spec, parameter.data.zero_().view(-1)):
            piece.tensor.copy_(whole[piece.box.index()])
        del parameter.distribution


def spec_of(parameter: Tensor) -> ShardSpec:
    """A plain parameter, such as one of a user's own modules, is whole on every tensor rank."""
    return getattr(parameter, "spec", None) or replicated(tuple(parameter.shape), summed=False)


def pieces_of(name: str, spec: ShardSpec, flat: Tensor, first: int = 0) -> Iterator[Piece]:
    """`flat` holds some of a parameter's local elements, from number `first` on."""
    for offset, box in spec.pieces(first, first + len(flat)):
        view = flat[offset - first :][: box.size].view(box.shape)
        yield Piece(name, spec.global_shape, box, view)


def weights_of(model: nn.Module) -> Iterator[Piece]:
    for name, parameter in model.named_parameters():
        yield from pieces_of(name, spec_of(parameter), parameter.data.view(-1))


def fill(pieces: Iterable[Piece], whole_tensor: Callable[[str], Tensor]) -> None:
    """Cut each piece out of its global tensor. Only one of those exists at a time."""
    for name, group in groupby(pieces, key=lambda piece: piece.name):
        whole = whole_tensor(name)
        for piece in group:
            piece.tensor.copy_(whole[piece.box.index()])
        del whole
