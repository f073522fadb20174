"""Flags that pick layers: N for every Nth, or a 0 or 1 for each. The text is never run."""

import ast
from collections.abc import Callable, Sequence
from typing import Any

from megatron_lite import limits
from megatron_lite.messages import UserError


def layer_pattern(
    option: str, words: Sequence[str], layers: int, rule: Callable[[int, int], bool]
) -> tuple[str, ...]:
    """A "0" or "1" for each layer. `rule` gets a layer's number from 0, and N. An N of 0, like
    no words, gives an empty pattern."""
    text = ("," if all(map(str.isdecimal, words)) else " ").join(words) or "0"
    try:
        is_short = len(text) <= 8 * limits.LAYERS
        value = _value_of(ast.parse(text.strip(), mode="eval").body) if is_short else []
    except (SyntaxError, ValueError, TypeError, OverflowError, RecursionError, MemoryError):
        value = []
    if isinstance(value, int):
        return tuple(str(int(rule(layer, value))) for layer in range(layers) if value)
    if len(value) != layers or not set(value) <= {0, 1}:
        raise UserError(
            f"{option} {text:.60} is no pattern for --num-layers {layers}; give N for every Nth "
            f"layer, or a 0 or 1 for each, as in '[0]*1+[1]*{max(1, layers - 1)}'"
        )
    return tuple(map(str, value))


def is_marked(pattern: Sequence[str], layer: int, if_empty: bool) -> bool:
    """Whether the pattern has a 1 for the layer. Prediction's blocks go by the last layer."""
    return pattern[min(layer, len(pattern) - 1)] == "1" if pattern else if_empty


def _value_of(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=int(number)):
            return int(number)
        case ast.List(elts=entries) | ast.Tuple(elts=entries):
            return [int(_value_of(entry)) for entry in entries]
        case ast.BinOp(left=left, op=ast.Add() | ast.Mult() as operator, right=right):
            sides, adds = [_value_of(left), _value_of(right)], isinstance(operator, ast.Add)
            one, other = (x if isinstance(x, int) else len(x) for x in sides)
            if (one + other if adds else one * other) <= limits.LAYERS:
                return sides[0] + sides[1] if adds else sides[0] * sides[1]
    raise ValueError
