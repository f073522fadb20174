"""Layer patterns: the values of flags that pick some layers, such as `--moe-layer-freq`.

A pattern is a number N, for every Nth layer, or a list with a 0 or 1 for each layer. As in
Megatron, the list may be a Python expression such as `[0]*3+[1]*58`. It is parsed, and never run.
"""

import ast
import operator
from collections.abc import Callable, Sequence
from typing import Any

from megatron_lite import limits
from megatron_lite.messages import UserError

_LONGEST_TEXT = 8 * limits.LAYERS


def layer_pattern(
    option: str, words: Sequence[str], layers: int, rule: Callable[[int, int], bool]
) -> tuple[str, ...]:
    """Expand the value of the flag `option` into a "0" or "1" for each layer.

    If the value is a number N, `rule(layer, N)` says which layers, counted from 0, get a "1".
    An N of 0, or no words, gives an empty pattern.
    """
    # Separate numbers make a list. Other words are one expression that the shell has split.
    separator = "," if all(word.isdecimal() for word in words) else " "
    text = separator.join(words)
    if not text:
        return ()

    value = _evaluate_text(text)
    if value == 0:
        return ()
    if isinstance(value, int):
        return tuple("1" if rule(layer, value) else "0" for layer in range(layers))
    if value is None or len(value) != layers or not set(value) <= {0, 1}:
        raise UserError(
            f"{option} {text:.60} is no pattern for --num-layers {layers}; give N for every Nth "
            f"layer, or a 0 or 1 for each, as in '[0]*1+[1]*{max(1, layers - 1)}'"
        )
    return tuple(str(mark) for mark in value)


def is_every_nth(layer: int, n: int) -> bool:
    """The rule that marks the Nth layer, the 2Nth and so on."""
    return (layer + 1) % n == 0


def is_marked(pattern: Sequence[str], layer: int, if_empty: bool) -> bool:
    """Whether a layer pattern has a "1" for this layer. An empty pattern gives `if_empty`.

    Multi-token prediction (MTP) blocks are numbered after the layers, and take the last one's mark.
    """
    if not pattern:
        return if_empty
    return pattern[min(layer, len(pattern) - 1)] == "1"


def _evaluate_text(text: str) -> int | list[int] | None:
    """The number or list that a pattern's expression comes to; None if it is malformed."""
    if len(text) > _LONGEST_TEXT:
        return None
    try:
        return _evaluate(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, OverflowError, RecursionError, MemoryError):
        return None


def _evaluate(node: ast.expr) -> int | list[int]:
    """Evaluate a syntax tree of integers, lists, `+` and `*`. Anything else raises an error."""
    match node:
        case ast.Constant(value=int(number)):
            return int(number)  # True and False count as 1 and 0
        case ast.List(elts=elements) | ast.Tuple(elts=elements):
            return [_evaluate_integer(element) for element in elements]
        case ast.BinOp(op=ast.Add()):
            return _evaluate_operation(node, operator.add)
        case ast.BinOp(op=ast.Mult()):
            return _evaluate_operation(node, operator.mul)
    raise ValueError("only integers, lists, + and * are allowed")


def _evaluate_integer(node: ast.expr) -> int:
    value = _evaluate(node)
    if not isinstance(value, int):
        raise ValueError("lists do not nest")
    return value


def _evaluate_operation(node: ast.BinOp, operation: Callable[..., Any]) -> int | list[int]:
    """Evaluate a `+` or `*`, unless the result would be larger than any model's layer count."""
    left = _evaluate(node.left)
    right = _evaluate(node.right)
    # On the operands' sizes, the same operation gives the result's size without building it.
    if operation(_size(left), _size(right)) > limits.LAYERS:
        raise ValueError("the result is too large")
    return operation(left, right)


def _size(value: int | list[int]) -> int:
    """The value of a number, or the length of a list."""
    if isinstance(value, int):
        return value
    return len(value)
