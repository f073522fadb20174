"""What a block costs, found by running it forward and backward on tensors that have no memory.

Time is counted in operators. Each buffer lives from the one that makes it until it is freed, so the
memory at any moment is a sum. For a compiled block, `_fuse` then drops what the compiler would.
"""

import contextlib
import math
import re
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from megatron_lite import torch_internals

# Operators that the compiler calls as they are. It fuses the others with their neighbours.
OPAQUE = re.compile(r"(?!aten::).*|aten::(.*attention.*|(add|badd)?b?mm|convolution.*)")


@dataclass(frozen=True)
class BlockCost:
    saved: int  # bytes that wait for backward, the input among them
    working: int  # the most that either pass holds beside those
    flops: int  # of the forward pass
    deferred: int  # bytes that wait for the weights' pass of a zero-bubble schedule
    largest_product: int  # in FP8: the bytes of its operands, and of its weight's gradient


@dataclass(eq=False)
class _Buffer:
    size: int
    born: int  # the number of the operator that made it
    inputs: list["_Buffer"]  # of that operator, if it can be fused
    is_mask: bool
    is_stored: bool = True  # and not just passed on within a fused kernel
    died: float = float("inf")


def block_cost(
    forward: Callable[[Tensor], Tensor], x: Tensor, compiled: bool, window: int = 0
) -> BlockCost:
    seen = min(window or len(x), len(x))
    trace = _Trace(2 * seen - seen**2 // len(x))
    with torch_internals.watching_operators(trace.note), torch.enable_grad():
        x = torch.empty_like(x).requires_grad_()
        with _AsOnGpu() if x.is_meta else contextlib.nullcontext():
            y = forward(x)
        turn, flops = len(trace.operators), trace.flops  # the moment between the two passes
        grad = torch.empty_like(y)
        y.backward(grad)
    ends = [trace.buffer_of(each) for each in (x, y, grad, x.grad)]
    if compiled:
        _fuse(trace, turn, ends)

    def held(moment: int) -> int:
        return sum(b.size for b in trace.buffers if b.is_stored and b.born <= moment <= b.died)

    saved = held(turn) - y.nbytes - grad.nbytes
    peak = max(map(held, range(len(trace.operators))))
    return BlockCost(saved, peak - saved, flops, trace.deferred, trace.largest)


class _Trace:
    def __init__(self, span: int) -> None:
        """`span` is twice the keys that a query sees, in the mean."""
        self.span, self.flops, self.deferred, self.largest = span, 0, 0, 0
        self.operators: list[tuple[bool, list[_Buffer], list[_Buffer]]] = []  # opaque, in, out
        self.buffers: list[_Buffer] = []
        self._by_storage: weakref.WeakKeyDictionary[Any, _Buffer] = weakref.WeakKeyDictionary()

    def buffer_of(self, tensor: Any) -> _Buffer:
        return self._by_storage[tensor.untyped_storage()]

    def note(self, name: str, arguments: list[Tensor], results: list[Tensor]) -> None:
        given, is_opaque = [x.untyped_storage() for x in arguments], bool(OPAQUE.fullmatch(name))
        inputs = [self._by_storage[each] for each in given if each in self._by_storage]
        outputs = []
        for result, storage in ((x, x.untyped_storage()) for x in results):
            if storage not in self._by_storage and storage not in given:
                now, is_mask = len(self.operators), result.dtype == torch.bool
                buffer = _Buffer(storage.nbytes(), now, [] if is_opaque else inputs, is_mask)
                self._by_storage[storage] = buffer
                weakref.finalize(storage, self._free, buffer)
                outputs.append(buffer)
        self.operators.append((is_opaque, inputs, outputs))
        self.buffers += outputs
        if re.search(r"(mm|::_(column|row|grouped)_forward)$", name):
            depth = arguments[-2 if name.endswith("mm") else 0].shape[-1]
            self.flops += 2 * results[0].numel() * depth
            if name.endswith("_forward"):
                ends, weight = (arguments[0], results[0]), math.prod(arguments[1].shape[-2:])
                self.deferred += sum(x.nbytes for x in ends)
                casts = arguments[0].numel() + 2 * results[0].numel()  # a gradient goes both ways
                self.largest = max(self.largest, casts + 4 * weight)
        elif name == "aten::convolution":
            self.flops += 2 * results[0].numel() * math.prod(arguments[1].shape[1:])
        elif "attention" in name:  # two products
            self.flops += (arguments[0].numel() + results[0].numel()) * self.span

    def _free(self, buffer: _Buffer) -> None:
        buffer.died = len(self.operators) - 1


def _fuse(trace: _Trace, turn: int, ends: list[_Buffer]) -> None:
    """Keep the buffers that compiled code would store, each until its last reader."""
    stored = {b for opaque, ins, outs in trace.operators if opaque for b in ins + outs} | {*ends}
    for buffer in trace.buffers:
        buffer.is_stored, buffer.died = buffer in stored, buffer.born
    # Backward computes a value again where its sources take less room than it would itself.
    # The compiler keeps some masks all the same, so all are counted.
    needed = {b for _, ins, _ in trace.operators[turn:] for b in ins if b.born < turn}
    saved = needed & stored
    for buffer in sorted(needed - stored, key=lambda buffer: buffer.born):
        sources = _sources([buffer])
        if buffer.is_mask or sum(source.size for source in sources - saved) >= buffer.size:
            buffer.is_stored, sources = True, {buffer}
        saved |= sources
    for moment, (is_opaque, inputs, outputs) in enumerate(trace.operators):
        if is_opaque or any(buffer.is_stored for buffer in outputs):
            for source in _sources(inputs):
                source.died = moment
    for buffer in ends:
        buffer.died = len(trace.operators)


def _sources(buffers: Iterable[_Buffer]) -> set[_Buffer]:
    """The stored buffers that a kernel reads in order to have these."""
    seen, waiting = set(), list(buffers)
    while waiting:
        if (buffer := waiting.pop()) not in seen:
            seen.add(buffer)
            waiting += [] if buffer.is_stored else buffer.inputs
    return {buffer for buffer in seen if buffer.is_stored}


class _AsOnGpu(TorchFunctionMode):
    """The meta device would spell out two functions that have a kernel of their own on GPUs."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.rms_norm, F.rms_norm):
            return F.layer_norm(*args[:3])
        if function is F.scaled_dot_product_attention:
            q, k, v = (x.transpose(1, 2) for x in args[:3])
            flash = torch_internals.ATTENTION["flash"]
            return flash(q, k, v, None, q.shape[1], 0.0, 1.0).transpose(1, 2)
        return function(*args, **(kwargs or {}))
