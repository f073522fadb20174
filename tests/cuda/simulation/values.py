"""Real values under the simulated driver.

Each CUDA operator first runs as it is, for its checks, strides and allocations. Its CPU twin then
fills the results. Memory that nothing has written reads as NaN.
"""

import ctypes
import os
import re
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from tests.cuda.simulation import collectives, contracts, graphs, triton
from tests.cuda.simulation.memory import DRIVER, checks_only, on_host, poison

ALLOCATES = re.compile("(new_)?empty.*")
COMPUTES_NOTHING = {
    "_has_compatible_shallow_copy_type",
    "_pin_memory",
    "_unsafe_view",
    "is_pinned",
    "is_same_size",
    "lift_fresh",
    "record_stream",
    "resize_",
    "set_",
}
ANSWERS_THE_HOST = {"_local_scalar_dense", "allclose", "equal", "is_nonzero"}
CUDA = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
DRIVER_HAS_VALUES = ctypes.c_bool.in_dll(DRIVER, "null_has_values")


def compute_from_now_on():
    """In this process, on this thread and on autograd's."""
    if DRIVER_HAS_VALUES.value:
        return
    DRIVER_HAS_VALUES.value = True
    # Without values, the compiler folds each constant to 0. Its graphs must not come here.
    cache = os.environ["TORCHINDUCTOR_CACHE_DIR"].removesuffix("-values")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{cache}-values"
    graphs.replay_with_values()
    collectives.carry_over_gloo()
    triton.interpret_kernels()
    _give_the_compiler_values()
    Values().__enter__()


def _give_the_compiler_values():
    """It allocates past the dispatcher, and folds constants on the device with modes off."""
    from torch._inductor.fx_passes.joint_graph import UniformValueConstantFolder

    allocate = torch._C._dynamo.guards._empty_strided_cuda
    fold = UniformValueConstantFolder.run

    def fold_with_values(folder):
        with Values():
            return fold(folder)

    torch._C._dynamo.guards._empty_strided_cuda = lambda *given: _poisoned(allocate(*given))
    UniformValueConstantFolder.run = fold_with_values


class Values(TorchDispatchMode):
    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not any(map(_is_on_gpu, tree_leaves([args, kwargs]))):
            return operator(*args, **kwargs)
        if operator.namespace in ("c10d", "inductor") or _computes_nothing(operator):
            return operator(*args, **kwargs)
        if operator.namespace != "aten":  # written in Python, from other operators
            with self:
                return operator.redispatch(CUDA, *args, **kwargs)
        if _is_composite(operator):
            with self:
                return operator.decompose(*args, **kwargs)
        return _run_and_compute(operator, args, kwargs)


def _is_on_gpu(x):
    device = x.device if isinstance(x, torch.Tensor) else x
    return isinstance(device, torch.device) and device.type == "cuda"


def _is_composite(operator):
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return has_kernel("CompositeImplicitAutograd") and not has_kernel("CUDA")


def _computes_nothing(operator):
    if operator._opname in COMPUTES_NOTHING or torch.Tag.inplace_view in operator.tags:
        return True
    return operator.is_view and not _is_composite(operator)  # `to` and `reshape` may copy


def _poisoned(x):
    with graphs.on_the_cpu():
        view = on_host(x)
    if x.is_cuda:
        graphs.launch(partial(poison, view))
    return x


def _run_and_compute(operator, args, kwargs):
    draw = _draw_of(operator, args, kwargs)
    with checks_only():
        result = operator(*args, **kwargs)
    if draw:
        draw.advance_generator()
    if ALLOCATES.fullmatch(operator._opname):
        return _poisoned(result)
    args, kwargs = on_host(tree_map(_by_value, (args, kwargs)))
    kwargs = {name: x for name, x in kwargs.items() if name not in ("pin_memory", "generator")}
    if operator._opname in ANSWERS_THE_HOST:
        return operator(*args, **kwargs)
    if torch.Tag.dynamic_output_shape in operator.tags and _has_read_sizes(operator, args):
        return tree_map(torch.Tensor.cuda, operator(*args, **kwargs))
    graphs.launch(partial(_compute, operator, args, kwargs, on_host(result), draw))
    return result


def _has_read_sizes(operator, args):
    """Whether the result's size came from the device, and so as 0."""
    return operator._opname != "index" or any(
        x.dtype == torch.bool for x in args[1] if x is not None
    )


def _by_value(x):
    """A kernel is given a CPU's scalar as a number."""
    is_scalar = isinstance(x, torch.Tensor) and x.is_cpu and x.dim() == 0
    return x.clone() if is_scalar and torch.cuda.is_current_stream_capturing() else x


def _draw_of(operator, args, kwargs):
    if torch.Tag.nondeterministic_seeded not in operator.tags or "backward" in operator._opname:
        return None
    given = contracts.by_name(operator, args, kwargs)
    if "attention" in operator._opname and not given.dropout_p:
        return None
    default = torch.cuda.default_generators[torch.cuda.current_device()]
    return graphs.Draw(kwargs.get("generator") or default)


def _compute(operator, args, kwargs, results, draw):
    if draw is None:
        values = contracts.compute(operator, args, kwargs)
    else:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(draw.seed)
            values = contracts.compute(operator, args, kwargs)
    for result, value in zip(tree_leaves(results), tree_leaves(values), strict=False):
        are_tensors = isinstance(result, torch.Tensor) and isinstance(value, torch.Tensor)
        if are_tensors and result.data_ptr() != value.data_ptr():
            result.copy_(value)
