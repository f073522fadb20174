"""What a stretch of code asks of a GPU: FLOPs, and the bytes that its other kernels move.

A kernel is taken to read each of its inputs once and to write each of its outputs once. Of a table
that it indexes, or a tensor of which it takes a slice, only that part counts.
"""

import math
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Regular expressions and sets of ATen's operator names.
MATMULS = "(add|badd)?b?mm_?|_grouped_mm|_scaled_(grouped_|add)?mm(_v2|_)?"
MOVE_NOTHING = "(new_)?empty.*|_unsafe_view|.*_reinterpret_tensor|record_stream|set_|resize_"
ONLY_WRITE = "copy_|_foreach_copy_|fill_|zero_|_foreach_zero_|random_"
IGNORE_THEIR_INPUT = ".*_like|new_.*"
READ_PART_OF_A_TABLE = {"index", "embedding", "gather", "index_select"}
WRITE_PART_OF_A_TABLE = {"index_put_", "_index_put_impl_", "index_add_", "scatter_"}

ATTENTION_KERNELS = ("cudnn", "flash", "efficient")
# How many times each of Triton's accesses moves the memory that it touches.
TRITON_PASSES = {"load": 1, "store": 1, "atomic_add": 2}


@dataclass
class Counts:
    """The FLOPs of matmuls and attention, and the memory traffic of all other kernels."""

    # By "product", "FP8 product" or the name of an attention kernel.
    flops: Counter[str] = field(default_factory=Counter)
    moved: Counter[str] = field(default_factory=Counter)  # bytes of the other kernels, by name


class Counting(TorchDispatchMode):
    """A dispatch mode that adds up `counts` between `start` and `stop`.

    It sees eager operators, those inside our own, and the compiler's kernels.
    """

    def __init__(self) -> None:
        super().__init__()
        self.counts = Counts()
        self._run = CachingAutotuner.run  # launches each of the compiler's Triton kernels

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def start(self) -> None:
        def run(kernel: Any, *arguments: Any, **options: Any) -> Any:
            self.counts.moved[kernel.fn.__name__] += _triton_bytes(kernel.fn, arguments)
            return self._run(kernel, *arguments, **options)

        CachingAutotuner.run = run  # type: ignore[method-assign]
        self.__enter__()

    def stop(self) -> None:
        self.__exit__(None, None, None)
        CachingAutotuner.run = self._run  # type: ignore[method-assign]

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator.namespace in ("megatron_lite", "torch_attn"):
            with self:
                cuda = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
                return operator.redispatch(cuda, *args, **kwargs)
        if not torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CUDA"):
            with self:  # inside an operator, composites such as `linear` arrive whole
                result = operator.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        result = operator(*args, **kwargs)
        self._count(operator, args, kwargs, result)
        return result

    def _count(self, operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """Add one eager operator's FLOPs or bytes to the counts."""
        name = operator._opname
        argument_names = (argument.name for argument in operator._schema.arguments)
        given = dict(zip(argument_names, args, strict=False)) | kwargs
        if re.fullmatch(MATMULS, name):
            left, right = args[1:3] if "add" in name else args[:2]  # addmm takes its addend first
            kind = "FP8 product" if left.itemsize == 1 else "product"
            self.counts.flops[kind] += _matmul_flops(left, right)
        elif name.startswith("grouped_mm_fallback"):
            # transformers' loop over experts, which gets no rows here, counts as a grouped matmul.
            matmuls = 2 if "backward" in name else 1
            self.counts.flops["product"] += matmuls * _matmul_flops(args[0], args[1])
        elif "attention" in name:
            kernel = next(kernel for kernel in ATTENTION_KERNELS if kernel in name)
            self.counts.flops[kernel] += _attention_flops(name, given)
        elif not operator.is_view and not re.fullmatch(MOVE_NOTHING, name):
            self.counts.moved[name] += _eager_bytes(operator, given, result)


def _matmul_flops(left: torch.Tensor, right: torch.Tensor) -> int:
    return 2 * left.numel() * right.shape[-1]


def _attention_flops(name: str, given: dict[str, Any]) -> int:
    """An attention kernel's FLOPs: the causal half of two matmuls forward, or five backward."""
    matmuls = 5 if "backward" in name else 2
    keys = given.get("max_k") or given.get("max_seqlen_k") or given["key"].shape[-2]
    return matmuls * given["query"].numel() * keys


def _bytes(value: Any) -> int:
    """The bytes of the CUDA tensors in a nested value. A broadcast dimension counts once."""
    total = 0
    for leaf in tree_leaves(value):
        if isinstance(leaf, torch.Tensor) and leaf.is_cuda:
            dimensions = zip(leaf.shape, leaf.stride(), strict=True)
            total += leaf.itemsize * math.prod(size for size, stride in dimensions if stride)
    return total


def _eager_bytes(operator: Any, given: dict[str, Any], result: Any) -> int:
    """The bytes that an eager operator reads and writes, from its arguments by name."""
    name = operator._opname
    if name in READ_PART_OF_A_TABLE:  # it reads those rows, and writes them
        return 2 * _bytes(result)
    if name in WRITE_PART_OF_A_TABLE:  # it reads the new rows and the old ones, and writes them
        return 3 * _bytes([value for key, value in given.items() if key != "self"])
    if re.fullmatch(IGNORE_THEIR_INPUT, name):
        return _bytes(result)

    arguments = operator._schema.arguments
    written = {each.name for each in arguments if each.alias_info and each.alias_info.is_write}
    if name == "_fused_adamw_" and given.get("grad_scale") is None:
        written.remove("grads")  # it writes the gradients only to unscale them
    unread = written if re.fullmatch(ONLY_WRITE, name) else {"out"}
    inputs = [value for key, value in given.items() if key not in unread]
    outputs = [given.get(key) for key in written] if written else result
    return _bytes(inputs) + _bytes(outputs)


def _triton_bytes(kernel: Any, arguments: tuple[Any, ...]) -> int:
    """The bytes that a compiled kernel moves, from the loads and stores in its source."""
    given = dict(zip(kernel.arg_names, arguments, strict=False))
    sizes = [value for name, value in given.items() if name.endswith("numel")]
    total = 0
    for name, tensor in given.items():
        for access, passes in TRITON_PASSES.items():
            offsets = set(re.findall(rf"tl\.{access}\({name} \+ ([^,]*)", kernel.src))
            if not offsets:
                continue
            touched = _bytes(tensor)
            if sizes:  # the kernel may run over only a slice of the tensor
                touched = min(touched, len(offsets) * math.prod(sizes) * tensor.itemsize)
            total += passes * int(touched)
    return total
