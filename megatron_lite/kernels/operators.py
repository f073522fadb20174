"""Our own operators. Every collective of a block sits inside one, where the compiler can neither
reorder it nor keep what it gathered."""

import inspect
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

_OPERATORS = torch.library.Library("megatron_lite", "FRAGMENT")
_SOURCE_FILES: set[str] = set()  # of the operators, which torch too keeps for the whole process


def opaque(fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """An operator with no derivative that the compiler calls as it is. `fake` gives the shape
    of its result. `torch.library.custom_op` would cost the host several times as much a call."""

    def register(function: Callable[..., Any]) -> Any:
        operator = _define(function, "CompositeExplicitAutograd")
        torch.library.register_fake(operator, fake, lib=_OPERATORS)
        _OPERATORS.impl(function.__name__, torch.library.fallthrough_kernel, "Autograd")
        return operator

    return register


def traced(function: Callable[..., Any]) -> Any:
    """Lets a graph hold an `autograd.Function`, and still be cached."""
    return _define(function, "CompositeImplicitAutograd")


def checksum_of_operators() -> str:
    """A checksum of the files that define our operators, for the key of the compiler's cache."""
    sources = sorted(Path(file).read_bytes() for file in _SOURCE_FILES)
    return f"{zlib.crc32(b''.join(sources)):08x}"


def _define(function: Callable[..., Any], kind: str) -> Any:
    _SOURCE_FILES.add(inspect.getfile(function))
    _OPERATORS.define(function.__name__ + torch.library.infer_schema(function, mutates_args=()))
    _OPERATORS.impl(function.__name__, function, kind)
    return getattr(torch.ops.megatron_lite, function.__name__).default
