"""Stand-ins for the other ends of a layer's links, when the layer is tried alone.

Each works token by token, and gives the same result on every layout.
"""

import torch
from torch import Tensor

from megatron_lite.model.gpt import GPTModel
from megatron_lite.model.links import Link, Sent
from megatron_lite.parallel.tensor.region import TensorRegion, f, g


def ends_at(layer: int, model: GPTModel) -> frozenset[str]:
    """Describe what a layer sends and receives, apart from which layers are at the other ends."""
    ends = set()
    for link in model.links:
        tensor = f"{link.origin.name} {link.width} {link.on_heads}"
        if link.origin.layer == layer:
            ends.add(f"sends {tensor}")
        if link.receiver == layer:
            ends.add(f"receives {tensor}")
    return frozenset(ends)


def received_from(x: Tensor, model: GPTModel, layer: int) -> dict[str, Tensor]:
    """Make each tensor that a layer receives from the first feature of its input x."""
    received = {}
    for link in model.links:
        if link.receiver != layer:
            continue
        feature = x.flatten(2)[:, :, :1]  # [s / slices, b, 1]
        if link.on_heads:
            feature = f(feature, _region_of(model))
        tensor = (feature + _marks(link, model)).sin()
        if link.width is None and model.recipe.streams > 1:
            tensor = tensor.unflatten(2, (model.recipe.streams, -1))
        received[link.origin.name] = tensor
    return received


def added_to(y: Tensor, sent: Sent, model: GPTModel) -> Tensor:
    """Add to each token's output a weighted mean of the features that the layer sent for it."""
    links = {link.origin: link for link in model.links}
    for origin, tensor in sent.items():
        link = links[origin]
        weighted = tensor.flatten(2) * _marks(link, model).sin()
        summary = weighted.sum(2, keepdim=True) / _width_of(link, model) ** 0.5
        if link.on_heads:
            summary = g(summary, _region_of(model))
        y = (y.flatten(2) + summary).view(y.shape)
    return y


def _marks(link: Link, model: GPTModel) -> Tensor:
    """The numbers of those of a link's features that this rank holds."""
    groups = model.groups
    numbers = torch.arange(1.0, _width_of(link, model) + 1, device=groups.device)
    if link.on_heads:
        return numbers.chunk(groups.tensor.size)[groups.tensor.index]
    return numbers


def _width_of(link: Link, model: GPTModel) -> int:
    return link.width or model.recipe.streams * model.spec.hidden_size


def _region_of(model: GPTModel) -> TensorRegion:
    return TensorRegion(model.groups.tensor, model.groups.sequence_parallel)
