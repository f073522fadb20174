"""Our own operators. Every collective of a block sits inside one, where the compiler can neither
reorder it nor keep what it gathered."""

from collections.abc import Callable
from typing import Any

import torch

_OPERATORS = torch.library.Library("megatron_lite", "FRAGMENT")


def opaque(outline: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """An operator with no derivative that the compiler calls as it is. `outline` gives the shape
    of its result. `torch.library.custom_op` would cost the host several times as much a call."""

    def register(function: Callable[..., Any]) -> Any:
        operator = _define(function, "CompositeExplicitAutograd")
        torch.library.register_fake(operator, outline, lib=_OPERATORS)
        _OPERATORS.impl(function.__name__, torch.library.fallthrough_kernel, "Autograd")
        return operator

    return register


def traced(function: Callable[..., Any]) -> Any:
    """Lets a graph hold an `autograd.Function`, and still be cached."""
    return _define(function, "CompositeImplicitAutograd")


def _define(function: Callable[..., Any], kind: str) -> Any:
    _OPERATORS.define(function.__name__ + torch.library.infer_schema(function, mutates_args=()))
    _OPERATORS.impl(function.__name__, function, kind)
    return getattr(torch.ops.megatron_lite, function.__name__).default
