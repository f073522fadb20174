"""What lets a recipe's modules stand in for ours. The usual block needs none of this.

A part is built from a `LayerConfig`, takes activations, and returns a tensor of the same shape. A
recipe's part gets the context only if its `forward` has an argument of that name, and may return
another floating type. `ForwardContext.call` calls a part on those terms.
"""

import inspect
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megatron_lite.messages import UserError, require
from megatron_lite.model.block import Block
from megatron_lite.model.context import ForwardContext
from megatron_lite.parallel.parameters import tensors_of

_signature = lru_cache(maxsize=256)(inspect.signature)


class RecipeBlock(Block):
    """The usual block, for parts that a recipe may have made or assigned. It is `api.Block`."""

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        parts: Any = _CheckedParts(
            attention_norm=partial(context.call, self.attention_norm),
            attention=partial(_call_with_context, self.attention),
            attention_post_norm=partial(context.call, self.attention_post_norm),
            mlp_norm=partial(context.call, self.mlp_norm),
            mlp=partial(_call_with_context, self.mlp),
            mlp_post_norm=partial(context.call, self.mlp_post_norm),
        )
        return Block.forward(parts, x, context)


class _CheckedParts(NamedTuple):
    """A stand-in for a block in `Block.forward`, which calls each part through the context."""

    attention_norm: Callable[..., Tensor]
    attention: Callable[..., Tensor]
    attention_post_norm: Callable[..., Tensor]
    mlp_norm: Callable[..., Tensor]
    mlp: Callable[..., Tensor]
    mlp_post_norm: Callable[..., Tensor]


def _call_with_context(part: nn.Module, x: Tensor, context: ForwardContext) -> Tensor:
    return context.call(part, x)


def declare_use_of_context(layer: nn.Module) -> None:
    """Set `takes_context` on each module of a recipe's layer, by the signature of its `forward`."""
    for module in layer.modules():
        forward = getattr(module.forward, "__func__", module.forward)
        vars(module)["takes_context"] = "context" in _signature(forward).parameters


def require_own_tensors(layer: nn.Module, number: int) -> None:
    """Refuse a layer with a tensor that was not made, as a parameter or buffer, in its constructor.

    A layer may lie on any rank, and is built a second time to get its first values.
    """
    is_built_on_meta = torch.empty(0).is_meta
    for name, tensor in tensors_of(layer).items():
        belongs_elsewhere = hasattr(tensor, "spec") and tensor.spec.name
        if tensor.is_meta != is_built_on_meta or belongs_elsewhere:
            raise UserError(
                f"{name} of layer {number} was made outside its constructor, on a chosen device, "
                "or for another layer too; make it anew there, with no device"
            )
        if isinstance(tensor, nn.Parameter):
            is_allowed = tensor.is_floating_point()
        else:
            is_allowed = not tensor.is_complex()
        wanted = "real, and for a parameter floating"
        require(is_allowed, f"the type of {name}", tensor.dtype, wanted)

    for prefix, module in layer.named_modules():
        for attribute, value in vars(module).items():
            if isinstance(value, Tensor):
                name = f"{prefix}.{attribute}".removeprefix(".")
                raise UserError(
                    f"{name} of layer {number} is a bare tensor, which would get no values; make "
                    "it an nn.Parameter, or use register_buffer"
                )
