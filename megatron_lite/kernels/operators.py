"""Decorators that register our functions as torch operators, which compiled graphs can hold.

A differentiable kernel is built in three layers:

1. Its forward and backward passes are `opaque` operators, which the compiler calls as they are.
2. An `autograd.Function` pairs them.
3. A `traced` operator applies that Function, and is what the model calls.

Every collective of a block sits inside an opaque operator, where the compiler can neither reorder
it nor save what it gathered. An operator's arguments are tensors, numbers and strings only.
"""

import inspect
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from megatron_lite import torch_internals

# These are global because torch's own registry of operators is.
_LIBRARY = torch.library.Library("megatron_lite", "FRAGMENT")
_SOURCE_FILES = {torch_internals.__file__}  # that define operators, or that those trace through


def custom_op(function: Callable[..., Any]) -> Any:
    """Register a function as an operator that the compiler does not trace.

    Its fake implementation and any derivative are then registered with `torch.library`. torch's own
    `custom_op` would import the compiler at the first call, and cost several times as much at each.
    """
    return _define(function, "CompositeExplicitAutograd")


def opaque(fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Register a function as an operator with no derivative, which the compiler does not trace.

    `fake` takes the same arguments, and returns empty tensors of the results' shapes.
    """

    def register(function: Callable[..., Any]) -> Any:
        operator = custom_op(function)
        torch.library.register_fake(operator, fake, lib=_LIBRARY)
        _LIBRARY.impl(function.__name__, torch.library.fallthrough_kernel, "Autograd")
        return operator

    return register


def traced(function: Callable[..., Any]) -> Any:
    """Register a function as an operator that autograd and the compiler trace through.

    A graph that applies an `autograd.Function` directly is not cached. Inside such an operator,
    it is.
    """
    return _define(function, "CompositeImplicitAutograd")


def checksum_of_operators() -> str:
    """A checksum of the files that define our operators, for the key of the compiler's cache."""
    sources = sorted(Path(file).read_bytes() for file in _SOURCE_FILES)
    return f"{zlib.crc32(b''.join(sources)):08x}"


def _define(function: Callable[..., Any], dispatch_key: str) -> Any:
    """Define `torch.ops.megatron_lite.<function's name>`, with a schema from its annotations."""
    name = function.__name__
    _SOURCE_FILES.add(inspect.getfile(function))
    _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=()))
    _LIBRARY.impl(name, function, dispatch_key)
    return getattr(torch.ops.megatron_lite, name).default
