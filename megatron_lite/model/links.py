"""Links: tensors that one layer sends to a later one, beside the residual stream.

The receiver declares a link when it is built, so every pipeline stage knows which tensors cross
its borders. They travel with the residual stream, in one flat message.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_lite.messages import UserError

Shape = tuple[int, ...]


class Origin(NamedTuple):
    """Where a tensor comes from: the layer that sends it, and the name that it is sent under."""

    layer: int
    name: str


Sent = dict[Origin, Tensor]  # what a microbatch's layers have sent so far


class Link(NamedTuple):
    """A layer's declaration that it receives a tensor from an earlier layer."""

    origin: Origin
    receiver: int
    width: int | None  # a token's features, over all tensor ranks; None for the residual stream's
    on_heads: bool  # it lies as a column-parallel layer's output does


def links_across(links: Iterable[Link], layer: int) -> list[Link]:
    """One link for each tensor that is sent before `layer`, and received by it or after it."""
    crossing = {link.origin: link for link in links if link.origin.layer < layer <= link.receiver}
    return list(crossing.values())


def require_sent(link: Link, shape: Shape, offered: dict[str, Tensor]) -> None:
    """Refuse a link whose tensor is not among those that its sender `offered`, in this shape."""
    sender, name = link.origin
    declared = f"layer {link.receiver} receives {name} from layer {sender}"
    if name not in offered:
        raise UserError(f"{declared}, which does not send it; call context.send there")
    if offered[name].shape != shape:
        raise UserError(
            f"{declared} as {list(shape)}, but it is {list(offered[name].shape)}; give "
            "layer.receive its width, and on_heads if it is split by heads"
        )


def message_shape(shapes: Sequence[Shape]) -> Shape:
    """The shape of what `pack` makes of tensors of these shapes."""
    if len(shapes) == 1:
        return shapes[0]
    return (sum(math.prod(shape) for shape in shapes),)


def pack(tensors: Sequence[Tensor]) -> Tensor:
    """Join tensors into one message for the next pipeline stage. A lone one is not copied."""
    if len(tensors) == 1:
        return tensors[0]
    return torch.cat([tensor.flatten() for tensor in tensors])


def unpack(message: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
    """Undo `pack`. Each tensor is a copy, since compiled kernels expect aligned memory."""
    if len(shapes) == 1:
        return [message]
    parts = message.split([math.prod(shape) for shape in shapes])
    return [part.view(shape).clone() for part, shape in zip(parts, shapes, strict=True)]
