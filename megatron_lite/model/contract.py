"""What lets a recipe's modules stand in for ours. The usual block needs none of this.

A part is built from a `LayerConfig`, takes activations, and returns a tensor of the same shape. A
recipe's part gets the context only if its `forward` has an argument of that name, and may return
another floating type. `ForwardContext.call` calls a part on those terms.
"""

import inspect
from functools import lru_cache

import torch
from torch import Tensor, nn

from megatron_lite.messages import UserError, require
from megatron_lite.model.block import Block
from megatron_lite.model.context import ForwardContext
from megatron_lite.model.layer import LayerConfig
from megatron_lite.model.router import Router
from megatron_lite.parallel.parameters import tensors_of
from megatron_lite.parallel.tensor.layers import LinearLayer

_signature = lru_cache(maxsize=256)(inspect.signature)


class RecipeBlock(Block):
    """The usual block, for parts that a recipe may have made or assigned. It is `api.Block`.

    A branch that the layer lacks adds nothing, so a recipe's `forward` may call both.
    """

    def attention_branch(self, x: Tensor, context: ForwardContext) -> Tensor:
        if not self.has_attention:
            return torch.zeros_like(x)
        y = context.call(self.attention, context.call(self.attention_norm, x))
        return context.dropout(context.call(self.attention_post_norm, y))

    def mlp_branch(self, x: Tensor, context: ForwardContext) -> Tensor:
        if not self.has_mlp:
            return torch.zeros_like(x)
        y = context.call(self.mlp, context.call(self.mlp_norm, x))
        return context.dropout(context.call(self.mlp_post_norm, y))


def make_block(layer: LayerConfig) -> nn.Module:
    """Build a layer's block, which is the recipe's if it has one."""
    if not layer.recipe.changes_model and not layer.options.recomputation.modules:
        return Block(layer)
    return layer.make("block", RecipeBlock)  # which calls each part through the context


def add_adapters(block: nn.Module, layer: LayerConfig) -> None:
    """Offer each of a block's linear layers to the recipe's `adapter`, by its name in the block."""
    recipe = layer.recipe
    if recipe.adapter is None:
        return
    for name, module in list(block.named_modules()):
        if not isinstance(module, LinearLayer):
            continue
        with recipe.taking_blame():
            adapter = recipe.adapter(layer, name, module)
            is_usable = isinstance(adapter, nn.Module | None)
            require(is_usable, "the recipe's adapter", adapter, "an nn.Module, or None")
            if adapter is not None and module in adapter.modules():
                raise UserError(f"the adapter of {name} holds that layer; keep only its sizes")
        module.adapter = adapter


def require_room_for_streams(module: nn.Module, layer: LayerConfig) -> None:
    """Refuse the usual block, in a layer or in an MTP module, where there are several streams."""
    if layer.recipe.streams == 1:
        return
    block = module if layer.number < layer.model.num_layers else module.get_submodule("block")
    if type(block) is RecipeBlock:
        raise UserError(
            f"the recipe {layer.recipe.title} has {layer.recipe.streams} streams, and layer "
            f"{layer.number} has the usual block, which takes one; give every layer a block"
        )


class Hooks(nn.ModuleList):
    """The modules that the recipes put after the embedding or before the output, in order."""

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        for hook in self:
            x = context.call(hook, x)
        return x


def make_hooks(layer: LayerConfig, hook: str) -> Hooks:
    """Build the layer of "after_embedding" or "before_output". Only blocks can balance experts."""
    hooks = Hooks(layer.make_hooks(hook))
    if any(isinstance(module, Router) for module in hooks.modules()):
        raise UserError(
            f"the recipe {layer.recipe.title} has experts in {hook}, where nothing balances or "
            "logs their loads; put them in a block"
        )
    return hooks


def widened(x: Tensor, streams: int) -> Tensor:
    """Copy x [s, b, h] into each of several streams, as [s, b, streams, h]."""
    if streams == 1:
        return x
    return x.unsqueeze(2).repeat(1, 1, streams, 1)


def narrowed(x: Tensor, streams: int) -> Tensor:
    """Sum the streams that `widened` made."""
    if streams == 1:
        return x
    return x.sum(2)


def declare_use_of_context(layer: nn.Module) -> None:
    """Set `takes_context` on each module of a recipe's layer, by the signature of its `forward`."""
    for module in layer.modules():
        forward = getattr(module.forward, "__func__", module.forward)
        vars(module)["takes_context"] = "context" in _signature(forward).parameters


def require_reachable_modules(layer: nn.Module, number: int) -> None:
    """Refuse a module that is named like a method of its owner, since the method would hide it."""
    for path in dict(layer.named_modules()):
        prefix, _, name = path.rpartition(".")
        owner = type(layer.get_submodule(prefix))
        if getattr(owner, name, None) is not None:
            raise UserError(
                f"{path} of layer {number} is hidden by the attribute {name} of the class "
                f"{owner.__name__}; give the module another name"
            )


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
