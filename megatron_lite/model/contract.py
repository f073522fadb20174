"""Holding a recipe's modules to the contract of a part. The usual model needs none of this.

A part is built from a `LayerConfig`. It is called as `part(x, context=context)`, and a norm as
`norm(x)`. It returns a tensor of x's shape and type. A recipe may leave `context` out of a
`forward` that has no use for it, and may return another floating type.
"""

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from megatron_lite.messages import UserError, require
from megatron_lite.parallel.parameters import tensors_of


def hold_to_contract(part: nn.Module, *, is_strict: bool = True) -> None:
    """Let a recipe's module be called as ours are, and check what it returns.

    The module gets a subclass of its own class, as in torch's parametrisations, because a wrapper
    would change the names of its parameters. A module that is not `is_strict` may return anything,
    since the recipe's own code may be what calls it.
    """
    if getattr(part, "_keeps_contract", False):
        return
    base: Any = type(part)
    part.__class__ = _with_contract(base, is_strict)
    if "forward" in vars(part):  # one that was assigned to the module hides that of its class
        vars(part)["forward"] = _checked(part.forward, is_strict, input_at=0)


@lru_cache(maxsize=256)  # layers of one class get one subclass, and so share a compiled graph
def _with_contract(base: Any, is_strict: bool) -> type[nn.Module]:
    forward = _checked(base.forward, is_strict, input_at=1)  # after `self`
    members = {"forward": forward, "_keeps_contract": True, "__module__": base.__module__}
    return type(base.__name__, (base,), members)


def _checked(forward: Callable[..., Any], is_strict: bool, input_at: int) -> Callable[..., Any]:
    """Wrap a part's `forward`: drop `context` if it takes none, and cast the result to x's dtype.

    If `is_strict`, refuse a result that is not one tensor of the input's shape.
    """
    takes_context = "context" in inspect.signature(forward).parameters

    def checked_forward(*arguments: Any, **keywords: Any) -> Any:
        if not takes_context:
            keywords.pop("context", None)
        y = forward(*arguments, **keywords)
        if len(arguments) <= input_at:  # only a recipe's own code passes the input by name
            return y
        x = arguments[input_at]
        if isinstance(y, Tensor) and isinstance(x, Tensor) and y.shape == x.shape:
            return y.to(x.dtype)
        require(not is_strict, "the result of a part", y, "one tensor of the shape of its input")
        return y

    return checked_forward


def inherits_forward(module: nn.Module, base: type[nn.Module]) -> bool:
    """Whether a module's `forward` is that of `base`, apart from the contract's checks."""
    for kind in type(module).__mro__:
        if "forward" in vars(kind) and "_keeps_contract" not in vars(kind):
            return kind is base
    return False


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
