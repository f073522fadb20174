"""A block's memory and FLOPs, from a trace of its forward and backward pass on empty tensors.

Time is counted in operators: a moment is an operator's index in the trace. A buffer lives from the
operator that makes it until it is freed, so the memory at any moment is a sum. For a compiled
block, `_fuse` then drops the buffers that torch.compile would never write to memory.
"""

import contextlib
import math
import re
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, UntypedStorage
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from megatron_lite import torch_internals
from megatron_lite.kernels.recurrent import spans
from megatron_lite.kernels.recurrent.inputs import Inputs

# Operators that the compiler calls as they are: custom ones, attention, matmuls and convolutions.
# It fuses the others with their neighbours.
OPAQUE = re.compile(r"(?!aten::).*|aten::(.*attention.*|(add|badd)?b?mm|convolution.*)")
# The forward operators of our linear layers: column-parallel, row-parallel, and the experts'.
LINEAR_FORWARD = re.compile(r".*::_(column|row|grouped)_forward")
# The operators of Gated DeltaNet and Mamba-2.
RECURRENCE_FORWARD = "megatron_lite::_recurrence_forward"
RECURRENCE_BACKWARD = "megatron_lite::_recurrence_backward"


@dataclass(frozen=True, kw_only=True)
class BlockCost:
    """The bytes and FLOPs that one block needs for one microbatch."""

    saved_bytes: int  # activations kept for the backward pass, the block's input among them
    temporary_bytes: int  # the most that either pass holds besides those
    deferred_bytes: int  # kept for the weights' pass of a zero-bubble schedule
    fp8_matmul_bytes: int  # the largest linear layer's FP8 operands and weight gradient
    flops: int  # of the forward pass


@dataclass(eq=False)
class _Buffer:
    """A storage that a traced operator allocated, and the moments between which it lives."""

    size: int  # in bytes
    born: int
    inputs: list["_Buffer"]  # what a fused kernel would compute it from; none if it is opaque
    is_mask: bool
    is_stored: bool = True  # written to memory, and not just passed on within a fused kernel
    died: float = math.inf


class _Operator(NamedTuple):
    """One traced call, with the buffers that it read and those that it allocated."""

    is_opaque: bool
    inputs: list[_Buffer]
    outputs: list[_Buffer]


def block_cost(
    forward: Callable[[Tensor], Tensor], x: Tensor, is_compiled: bool, window: int = 0
) -> BlockCost:
    """Trace `forward` and its backward pass on an input like x [s, b, h], and sum up their cost.

    `window` is the size of the block's sliding window, or 0 if attention has none.
    """
    trace = _Trace(_twice_mean_keys(len(x), window))
    with torch_internals.watching_operators(trace.record), torch.enable_grad():
        x = torch.empty_like(x).requires_grad_()
        with _GpuKernels() if x.is_meta else contextlib.nullcontext():
            output = forward(x)
            backward_start = len(trace.operators)
            flops = trace.flops
            output_gradient = torch.empty_like(output)
            # Given a tensor, `backward` would leave the mode, which a recomputation needs too.
            torch.autograd.backward([get_gradient_edge(output)], [output_gradient])

    assert x.grad is not None
    boundary = [trace.buffer_of(tensor) for tensor in (x, output, output_gradient, x.grad)]
    if is_compiled:
        _fuse(trace, backward_start, boundary)

    # The output is the next block's input, and counts there.
    saved = trace.bytes_at(backward_start) - output.nbytes - output_gradient.nbytes
    peak = max(trace.bytes_at(moment) for moment in range(len(trace.operators)))
    return BlockCost(
        saved_bytes=saved,
        temporary_bytes=peak - saved,
        deferred_bytes=trace.deferred_bytes,
        fp8_matmul_bytes=trace.fp8_matmul_bytes,
        flops=flops,
    )


def forward_flops(forward: Callable[[Tensor], Tensor], x: Tensor, window: int = 0) -> int:
    """Run `forward` on x [s, b, h], and count its FLOPs as `block_cost` does."""
    trace = _Trace(_twice_mean_keys(len(x), window))
    with torch_internals.watching_operators(trace.record), torch.enable_grad():
        forward(x.requires_grad_())
    return trace.flops


def _twice_mean_keys(seq_length: int, window: int) -> int:
    """Return twice the mean number of keys that a causal query sees, which keeps it an integer."""
    most_keys = min(window, seq_length) if window else seq_length
    return 2 * most_keys - most_keys**2 // seq_length


class _Trace:
    """A record of the operators that a block runs, with their buffers and their FLOPs."""

    def __init__(self, twice_mean_keys: int) -> None:
        self.operators: list[_Operator] = []
        self.buffers: list[_Buffer] = []
        self.flops = 0
        self.deferred_bytes = 0
        self.fp8_matmul_bytes = 0
        self._twice_mean_keys = twice_mean_keys
        # Weak, so that the trace does not keep alive what the block frees.
        self._by_storage = weakref.WeakKeyDictionary[UntypedStorage, _Buffer]()

    def buffer_of(self, tensor: Tensor) -> _Buffer:
        return self._by_storage[tensor.untyped_storage()]

    def bytes_at(self, moment: int) -> int:
        """Return the bytes of all buffers that are in memory while that operator runs."""
        return sum(
            buffer.size
            for buffer in self.buffers
            if buffer.is_stored and buffer.born <= moment <= buffer.died
        )

    def record(self, name: str, arguments: list[Tensor], results: list[Tensor]) -> None:
        """Add one call of an operator to the trace."""
        self._record_buffers(name, arguments, results)
        self.flops += self._flops_of(name, arguments, results)
        if LINEAR_FORWARD.fullmatch(name):
            self._record_linear(x=arguments[0], weight=arguments[1], output=results[0])
        if name == RECURRENCE_BACKWARD:  # its last arguments are checkpoints and a gradient
            self._record_workspace(spans.backward_workspace(Inputs(*arguments[:-2])))

    def _record_buffers(self, name: str, arguments: list[Tensor], results: list[Tensor]) -> None:
        """Note which buffers an operator reads, and start the life of those that it allocates."""
        is_opaque = bool(OPAQUE.fullmatch(name))
        read = [argument.untyped_storage() for argument in arguments]
        inputs = [self._by_storage[storage] for storage in read if storage in self._by_storage]
        outputs = []
        for result in results:
            storage = result.untyped_storage()
            if storage in self._by_storage or storage in read:  # a view, or written in place
                continue
            buffer = _Buffer(
                size=storage.nbytes(),
                born=len(self.operators),
                inputs=[] if is_opaque else inputs,
                is_mask=result.dtype == torch.bool,
            )
            self._by_storage[storage] = buffer
            weakref.finalize(storage, self._record_free, buffer)
            outputs.append(buffer)
        self.operators.append(_Operator(is_opaque, inputs, outputs))
        self.buffers += outputs

    def _record_workspace(self, size: int) -> None:
        """Note the bytes that the last operator allocated and freed, unseen by the trace."""
        moment = len(self.operators) - 1
        buffer = _Buffer(size=size, born=moment, died=moment, inputs=[], is_mask=False)
        self.operators[moment].outputs.append(buffer)
        self.buffers.append(buffer)

    def _record_free(self, buffer: _Buffer) -> None:
        buffer.died = len(self.operators) - 1

    def _record_linear(self, x: Tensor, weight: Tensor, output: Tensor) -> None:
        """Note what a linear layer would hold under a zero-bubble schedule, and in FP8."""
        # The weight's gradient needs the input, and the output's gradient.
        self.deferred_bytes += x.nbytes + output.nbytes
        # A byte an element. The output's gradient is cast twice, once for each backward matmul.
        casts = x.numel() + 2 * output.numel()
        weight_gradient = torch.float32.itemsize * math.prod(weight.shape[-2:])
        self.fp8_matmul_bytes = max(self.fp8_matmul_bytes, casts + weight_gradient)

    def _flops_of(self, name: str, arguments: list[Tensor], results: list[Tensor]) -> int:
        """Count the FLOPs of a matmul, a convolution, attention or a recurrence. Others have 0."""
        if name.endswith("mm"):  # the matrices come last, after any bias
            return 2 * results[0].numel() * arguments[-2].shape[-1]
        if LINEAR_FORWARD.fullmatch(name):
            return 2 * results[0].numel() * arguments[0].shape[-1]
        if name == "aten::convolution":
            return 2 * results[0].numel() * math.prod(arguments[1].shape[1:])
        if name == RECURRENCE_FORWARD:  # its last argument is the state
            return _recurrence_flops(Inputs(*arguments[:-1]))
        if "attention" in name:  # queries by keys, and weights by values
            return (arguments[0].numel() + results[0].numel()) * self._twice_mean_keys
        return 0


def _recurrence_flops(inputs: Inputs) -> int:
    """Count the FLOPs of a recurrence token by token, which no kernel's size of chunk changes."""
    products = 2  # with the state: the key writes, and the query reads
    if inputs.beta is not None:
        products += 1  # in the delta rule the key reads too
    return 2 * products * inputs.v.numel() * inputs.k.shape[3]


def _fuse(trace: _Trace, backward_start: int, boundary: Sequence[_Buffer]) -> None:
    """Model the compiler's fusion: keep only the buffers that it stores, each until its last use.

    `boundary` has the block's input, its output and their gradients, which outlive the trace.
    """
    stored = set(boundary)
    for operator in trace.operators:
        if operator.is_opaque:
            stored.update(operator.inputs, operator.outputs)
    for buffer in trace.buffers:
        buffer.is_stored = buffer in stored
        buffer.died = buffer.born

    _store_for_backward(trace, backward_start)

    for moment, operator in enumerate(trace.operators):
        ends_a_kernel = operator.is_opaque or any(buffer.is_stored for buffer in operator.outputs)
        if ends_a_kernel:
            for source in _stored_sources(operator.inputs):
                source.died = moment
    for buffer in boundary:
        buffer.died = len(trace.operators)


def _store_for_backward(trace: _Trace, backward_start: int) -> None:
    """Mark as stored the fused forward values that the compiler saves for the backward pass.

    Backward recomputes a value whose sources take less room than the value would. The compiler
    saves some masks all the same, so all masks are counted.
    """
    needed: set[_Buffer] = set()
    for operator in trace.operators[backward_start:]:
        needed.update(buffer for buffer in operator.inputs if buffer.born < backward_start)

    saved = {buffer for buffer in needed if buffer.is_stored}
    for buffer in sorted(needed - saved, key=lambda buffer: buffer.born):
        sources = _stored_sources([buffer])
        bytes_to_recompute = sum(source.size for source in sources - saved)
        if buffer.is_mask or bytes_to_recompute >= buffer.size:
            buffer.is_stored = True
            saved.add(buffer)
        else:
            saved |= sources


def _stored_sources(buffers: Iterable[_Buffer]) -> set[_Buffer]:
    """Find the stored buffers that a fused kernel must read in order to compute these."""
    seen = set()
    waiting = list(buffers)
    while waiting:
        buffer = waiting.pop()
        if buffer in seen:
            continue
        seen.add(buffer)
        if not buffer.is_stored:
            waiting += buffer.inputs
    return {buffer for buffer in seen if buffer.is_stored}


class _GpuKernels(TorchFunctionMode):
    """A mode in which RMSNorm and attention are one operator each, as they are on a GPU.

    The meta device would decompose them, and so show temporaries that a GPU never allocates.
    """

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.rms_norm, F.rms_norm):
            return F.layer_norm(*args[:3])
        if function is F.scaled_dot_product_attention:
            q, k, v = (x.transpose(1, 2) for x in args[:3])
            flash = torch_internals.ATTENTION["flash"]
            return flash(q, k, v, None, q.shape[1], 0.0, 1.0).transpose(1, 2)
        return function(*args, **(kwargs or {}))
