"""As much of Triton's language and of Inductor's helpers as their kernels use, on CPU tensors."""

import math
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import as_tensor

TYPES = {
    "int1": torch.bool,
    "float8e4nv": torch.float8_e4m3fn,
    "float8e5": torch.float8_e5m2,
    "constexpr": int,
}
TORCH_NAMES = {"div_rn": "div", "fabs": "abs", "llrint": "round", "nearbyint": "round"}
TORCH_NAMES |= {"sqrt_rn": "sqrt"}
_program = SimpleNamespace(number=0, count=1)


def be_program(number, count):
    _program.number = number
    _program.count = count


@dataclass(frozen=True)
class Pointer:
    memory: torch.Tensor  # all of an allocation
    places: torch.Tensor | int

    @classmethod
    def to(cls, x):
        elements = x.untyped_storage().nbytes() // x.itemsize
        return cls(x.as_strided([elements], [1], 0)[x.storage_offset() :], 0)

    def __add__(self, offsets):
        return Pointer(self.memory, self.places + offsets)

    def reached(self, mask, *values):
        """The places, the mask (None if it hides nothing) and the values, in one shape."""
        mask = as_tensor(True if mask is None else mask)
        hides_nothing = bool(mask.all())
        places, mask, *values = torch.broadcast_tensors(as_tensor(self.places), mask, *values)
        used = as_tensor(self.places) if hides_nothing else places[mask]
        if used.numel():
            least, most = used.aminmax()
            assert least >= 0 and most < len(self.memory), "a kernel reaches out of bounds"
        return places, None if hides_nothing else mask, *values

    def consecutive(self, places):
        """A view of these places if they are in a row, which is far quicker than an index."""
        first = int(places.flatten()[0])
        in_a_row = torch.arange(first, first + places.numel(), dtype=places.dtype)
        if torch.equal(places.flatten(), in_a_row):
            return self.memory[first : first + places.numel()].view(places.shape)
        return None


def load(pointer, mask=None, other=None, **_):
    places, mask = pointer.reached(mask)
    if mask is None:
        view = pointer.consecutive(places)
        return pointer.memory[places.long()].clone() if view is None else view.clone()
    if other is None:
        other = math.nan if pointer.memory.is_floating_point() else -1
    values = torch.full(places.shape, other).to(pointer.memory.dtype)
    values[mask] = pointer.memory[places[mask].long()]
    return values


def store(pointer, values, mask=None, **_):
    places, mask, values = pointer.reached(mask, as_tensor(values).to(pointer.memory.dtype))
    if mask is not None:
        pointer.memory[places[mask].long()] = values[mask]
    elif (view := pointer.consecutive(places)) is not None:
        view.copy_(values)
    else:
        pointer.memory[places.long()] = values


def _atomic(reduction):
    def reduce(pointer, values, mask=None, **_):
        places, mask, values = pointer.reached(mask, values.to(pointer.memory.dtype))
        if mask is not None:
            places, values = places[mask], values[mask]
        pointer.memory.scatter_reduce_(0, places.flatten().long(), values.flatten(), reduction)

    return reduce


def cast(x, dtype, bitcast=False):
    x = _exact(x)
    return x.view(dtype) if bitcast else x.to(dtype)


def _exact(x):
    return as_tensor(x, dtype=torch.float64 if isinstance(x, float) else None)


def full(shape, value, dtype):
    return cast(value, dtype).expand([int(size) for size in shape])


def truncated_quotient(a, b):
    if isinstance(a, int) and isinstance(b, int):  # sizes
        return a // b
    return torch.div(a, b, rounding_mode="trunc")


def truncated_remainder(a, b):
    return a - b * truncated_quotient(a, b)


def device_assert(holds, message="", **_):
    assert as_tensor(holds).all(), message


def rand(seed, offsets):
    """Uniform numbers that follow from the seed and each offset."""
    x = (seed.long() + offsets.long()) * 0x2545F4914F6CDD1D
    x = (x ^ (x >> 29) ^ seed.long()) * 0x1B03738712FAD5C9
    return ((x >> 33) & 0xFFFFFF).float() / 2**24


def welford(mean, m2, weight, dim):
    """Joins partial means and sums of squared deviations."""
    total = weight.sum(dim, keepdim=True)
    joint = (mean * weight).sum(dim, keepdim=True) / total
    return joint.squeeze(dim), (m2 + weight * (mean - joint) ** 2).sum(dim), total.squeeze(dim)


def welford_reduce(x, mean, m2, weight, is_first):
    if is_first:
        return x, torch.zeros_like(m2), torch.ones_like(weight)
    new_mean = mean + (x - mean) / (weight + 1)
    return new_mean, m2 + (x - mean) * (x - new_mean), weight + 1


def _shrunk(x, top):
    return torch.where(x == top, 1.0, (x - top).exp())


def online_softmax_reduce(tops, sums, dim, *_):
    top = tops.amax(dim, keepdim=True)
    return top.squeeze(dim), (sums * _shrunk(tops, top)).sum(dim)


def online_softmax_combine(tops, sums, x, *_, weight=1.0):
    top = torch.maximum(tops, x)
    return top, sums * _shrunk(tops, top) + weight * _shrunk(x, top)


def online_softmax_reduce_scalar_combine(tops, sums, x, mask, dim, *_):
    mask = as_tensor(mask)
    top, total = online_softmax_reduce(x.where(mask, -math.inf), mask.float(), dim)
    return online_softmax_combine(tops, sums, top, weight=total)


def max_with_index(x, indexes, dim):
    top = x.amax(dim, keepdim=True)
    return top.squeeze(dim), indexes.where(x == top, 2**30).amin(dim)


def sort_with_index(x, indexes, count, dim, stable=False, descending=False):
    x, indexes = torch.broadcast_tensors(x, indexes)
    if count is not None:  # the padding goes last
        x = x.where(indexes < count, -math.inf if descending else math.inf)
    values, order = x.sort(dim=dim, descending=descending, stable=True)
    return values, indexes.gather(dim, order)


class Library(SimpleNamespace):
    """A name that it is not given is torch's."""

    def __getattr__(self, name):
        found = TYPES.get(name) or getattr(torch, TORCH_NAMES.get(name, name))
        if isinstance(found, torch.dtype | type):
            return found
        return lambda *arguments, **_: found(*map(as_tensor, arguments))


def _extreme(function):
    return lambda a, b, *_, **__: function(as_tensor(a), as_tensor(b))


def _ignore(*_, **__):
    pass


SCOPE = {
    "cast": cast,
    "math": math,
    "truncated_quotient": truncated_quotient,
    "truncated_remainder": truncated_remainder,
    "libdevice": Library(),
    "tl_math": Library(),
    "tl": Library(
        PropagateNan=SimpleNamespace(ALL=None),
        arange=lambda start, stop: torch.arange(start, stop, dtype=torch.int32),
        assume=_ignore,
        atomic_add=_atomic("sum"),
        atomic_max=_atomic("amax"),
        broadcast_to=lambda x, shape: as_tensor(x).broadcast_to([int(size) for size in shape]),
        cast=cast,
        debug_barrier=_ignore,
        device_assert=device_assert,
        fma=lambda a, b, c: a * b + c,
        full=full,
        load=load,
        max=lambda x, dim: x.amax(dim),
        maximum=_extreme(torch.maximum),
        minimum=_extreme(torch.minimum),
        multiple_of=lambda x, _: x,
        num_programs=lambda axis: as_tensor(1 if axis else _program.count, dtype=torch.int32),
        program_id=lambda axis: as_tensor(0 if axis else _program.number, dtype=torch.int32),
        rand=rand,
        range=lambda *bounds, **_: range(*map(int, bounds)),
        reshape=torch.reshape,
        static_assert=_ignore,
        store=store,
        sum=lambda x, dim, **_: x.sum(dim, dtype=x.dtype),
        where=lambda condition, a, b: torch.where(as_tensor(condition).bool(), a, b),
        zeros=lambda shape, dtype: full(shape, 0, dtype),
    ),
    "triton_helpers": SimpleNamespace(
        any=torch.any,
        div_floor_integer=lambda a, b: a // b,
        fmax2=torch.amax,
        fmaximum=_extreme(torch.fmax),
        max2=torch.amax,
        max_with_first_index=max_with_index,
        max_with_index=max_with_index,
        maximum=_extreme(torch.maximum),
        min2=torch.amin,
        minimum=_extreme(torch.minimum),
        online_softmax_combine=online_softmax_combine,
        online_softmax_reduce=online_softmax_reduce,
        online_softmax_reduce_scalar_combine=online_softmax_reduce_scalar_combine,
        promote_to_tensor=as_tensor,
        remainder_integer=lambda a, b: a % b,
        sort_with_index=sort_with_index,
        welford=welford,
        welford_reduce=welford_reduce,
    ),
}
