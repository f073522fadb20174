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

PRODUCTS = "(add|badd)?b?mm_?|_grouped_mm|_scaled_(grouped_|add)?mm(_v2|_)?"
ATTENTION_KERNELS = "cudnn", "flash", "efficient"
MOVE_NOTHING = "(new_)?empty.*|_unsafe_view|.*_reinterpret_tensor|record_stream|set_|resize_"
ONLY_WRITE = "copy_|_foreach_copy_|fill_|zero_|_foreach_zero_|random_"
IGNORE_THEIR_INPUT = ".*_like|new_.*"
READ_PART_OF_A_TABLE = {"index", "embedding", "gather", "index_select"}
WRITE_PART_OF_A_TABLE = {"index_put_", "_index_put_impl_", "index_add_", "scatter_"}


@dataclass
class Counts:
    # By "product", "FP8 product" or the name of an attention kernel.
    flops: Counter[str] = field(default_factory=Counter)
    moved: Counter[str] = field(default_factory=Counter)  # bytes of the other kernels, by name


class Counting(TorchDispatchMode):
    """A context. It sees eager operators, those inside our own, and the compiler's kernels."""

    def __init__(self) -> None:
        super().__init__()
        self.counts, self._run = Counts(), CachingAutotuner.run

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
        name, kwargs = operator._opname, kwargs or {}
        if operator.namespace in ("megatron_lite", "torch_attn"):
            with self:
                cuda = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
                return operator.redispatch(cuda, *args, **kwargs)
        if not torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CUDA"):
            with self:  # inside an operator, composites such as `linear` arrive whole
                if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = operator(*args, **kwargs)
        names = (argument.name for argument in operator._schema.arguments)
        given = dict(zip(names, args, strict=False)) | kwargs
        if re.fullmatch(PRODUCTS, name):
            a, b = args[1:3] if "add" in name else args[:2]
            kind = "FP8 product" if a.itemsize == 1 else "product"
            self.counts.flops[kind] += 2 * a.numel() * b.shape[-1]
        elif name.startswith("grouped_mm_fallback"):
            # transformers' loop over experts, which gets no rows here, counts as a grouped product.
            products = 2 if "backward" in name else 1
            self.counts.flops["product"] += products * 2 * args[0].numel() * args[1].shape[-1]
        elif "attention" in name:
            kernel = next(kernel for kernel in ATTENTION_KERNELS if kernel in name)
            self.counts.flops[kernel] += _attention_flops(name, given)
        elif not operator.is_view and not re.fullmatch(MOVE_NOTHING, name):
            self.counts.moved[name] += _eager_bytes(operator, given, result)
        return result


def _attention_flops(name: str, given: dict[str, Any]) -> int:
    """The causal half of two products forward, and of five backward."""
    query = given["query"]
    keys = given.get("max_k") or given.get("max_seqlen_k") or given["key"].shape[-2]
    return (5 if "backward" in name else 2) * query.numel() * keys


def _bytes(value: Any) -> int:
    tensors = [x for x in tree_leaves(value) if isinstance(x, torch.Tensor) and x.is_cuda]
    return sum(
        x.itemsize * math.prod(n for n, step in zip(x.shape, x.stride(), strict=True) if step)
        for x in tensors
    )


def _eager_bytes(operator: Any, given: dict[str, Any], result: Any) -> int:
    name, arguments = operator._opname, operator._schema.arguments
    written = {each.name for each in arguments if each.alias_info and each.alias_info.is_write}
    if name in READ_PART_OF_A_TABLE:
        return 2 * _bytes(result)
    if name in WRITE_PART_OF_A_TABLE:
        return 3 * _bytes([value for key, value in given.items() if key != "self"])
    if re.fullmatch(IGNORE_THEIR_INPUT, name):
        return _bytes(result)
    if name == "_fused_adamw_" and given.get("grad_scale") is None:
        written.remove("grads")
    unread = written if re.fullmatch(ONLY_WRITE, name) else {"out"}
    reads = _bytes([value for key, value in given.items() if key not in unread])
    return reads + _bytes([given.get(key) for key in written] if written else result)


def _triton_bytes(kernel: Any, arguments: tuple[Any, ...]) -> int:
    given, total = dict(zip(kernel.arg_names, arguments, strict=False)), 0
    sizes = [value for name, value in given.items() if name.endswith("numel")]
    for name, tensor in given.items():
        for access, passes in (("load", 1), ("store", 1), ("atomic_add", 2)):
            places = set(re.findall(rf"tl\.{access}\({name} \+ ([^,]*)", kernel.src))
            if places:
                touched = len(places) * math.prod(sizes) * tensor.itemsize if sizes else math.inf
                total += passes * int(min(_bytes(tensor), touched))
    return total
