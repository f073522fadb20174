"""What torch's CUDA operators compute, where the CPU has no such operator or rounds otherwise.

Each is written from the operator's documentation or source. Whatever a kernel need not write is
NaN here, and whatever it asserts on the device is asserted here.
"""

from itertools import pairwise
from types import SimpleNamespace

import torch
from torch.nn.functional import ScalingType
from torch.utils._pytree import tree_map

from tests.cuda.simulation import attention

BLOCK = 128  # elements that share a scale, in each dimension
TMA_BYTES = 16  # a grouped product's groups begin at multiples of this
LARGE_PRODUCT = 2**30  # multiplications


def by_name(operator, args, kwargs):
    arguments = operator._schema.arguments
    given = {argument.name: argument.default_value for argument in arguments}
    given |= {argument.name: x for argument, x in zip(arguments, args, strict=False)}
    return SimpleNamespace(**given | kwargs)


def compute(operator, args, kwargs):
    """The operator's results, from CPU tensors. Arguments that it changes are changed."""
    name = operator._opname
    if "attention" in name:
        return attention.compute(operator, by_name(operator, *_in_fp32((args, kwargs))))
    if name in CONTRACTS:
        return CONTRACTS[name](by_name(operator, *_in_fp32((args, kwargs))))
    if name.startswith("native_layer_norm"):  # a GPU keeps its statistics in fp32
        return operator(*_in_fp32(args), **kwargs)
    return operator(*args, **kwargs)


def _in_fp32(values):
    def upcast(x):
        is_half = isinstance(x, torch.Tensor) and x.dtype in (torch.bfloat16, torch.float16)
        return x.float() if is_half else x

    return tree_map(upcast, values)


def _matmul(a, b):
    """On AMD's CPUs, oneDNN takes half of MKL's time for a large one."""
    if a.dtype != torch.float32 or len(a) * b.numel() < LARGE_PRODUCT:
        return a @ b
    return torch.ops.mkldnn._linear_pointwise(a.contiguous(), b.T, None, "none", [], "")


def _added(given, product):
    """With beta 0, the old values are not read."""
    product = product * given.alpha
    return product + given.self * given.beta if given.beta else product


def _norms(given):
    """A GPU sums in a tree, and so stays accurate over millions of squares."""
    return [torch.linalg.vector_norm(x, given.ord, dtype=torch.float64) for x in given.self]


def _weight_of_norm(given):
    return 1 if given.weight is None else given.weight


def _rms_norm(given):
    inverse = (given.input.square().mean(-1, keepdim=True) + given.eps).rsqrt()
    return given.input * inverse * _weight_of_norm(given), inverse


def _rms_norm_backward(given):
    normalised = given.input * given.rstd
    grad = given.grad_out * _weight_of_norm(given)
    grad_input = (grad - normalised * (grad * normalised).mean(-1, keepdim=True)) * given.rstd
    return grad_input, (given.grad_out * normalised).flatten(0, -2).sum(0)


def _groups(ends):
    groups = [slice(*each) for each in pairwise([0, *ends.tolist()])]
    assert all(group.start <= group.stop for group in groups), f"offsets go down: {ends}"
    return groups


def _grouped(a, b, ends):
    """The groups lie along a's rows if b is a stack, and else along the inner dimension."""
    groups = _groups(ends)
    if b.dim() == 3:
        assert groups[-1].stop <= len(a), f"offsets pass the {len(a)} rows: {ends}"
        product = torch.full((len(a), b.shape[2]), torch.nan)
        for matrix, rows in zip(b, groups, strict=True):
            product[rows] = a[rows] @ matrix
        return product
    assert groups[-1].stop <= len(b), f"offsets pass the {len(b)} rows: {ends}"
    products = torch.full((len(groups), len(a), b.shape[1]), torch.nan)
    for product, inner in zip(products, groups, strict=True):
        if inner.start < inner.stop:
            product.copy_(a[:, inner] @ b[inner])
    return products


def _scaled_grouped(given):
    """With a scale for each row of a, and for each column of b, in each group."""
    assert given.recipe_a == given.recipe_b == [ScalingType.RowWise.value]
    (a_scales,), (b_scales,) = given.scale_a, given.scale_b
    groups = _groups(given.offs)
    product = _grouped(given.self.float(), given.mat2.float(), given.offs)
    if given.mat2.dim() == 3:
        for rows, scales in zip(groups, b_scales, strict=True):
            product[rows] *= a_scales[rows, None] * scales
        return product
    for inner in groups:
        assert inner.start < inner.stop, "CUTLASS cannot take an empty inner dimension"
        assert inner.start % TMA_BYTES == 0, f"a group is not aligned: {given.offs}"
    return product * a_scales.view(len(groups), -1, 1) * b_scales.view(len(groups), 1, -1)


def _scaled_product(given, a, b):
    (a_scales,), (b_scales,) = given.scale_a, given.scale_b
    (a_recipe,), (b_recipe,) = given.recipe_a, given.recipe_b
    if a_recipe in (ScalingType.TensorWise.value, ScalingType.RowWise.value):
        return (a.float() @ b.float()) * a_scales * b_scales
    assert len(a) % 4 == 0 and b.shape[1] % 4 == 0, "cuBLAS reads four scales of blocks at a time"
    return _unscaled(a, a_scales, a_recipe) @ _unscaled(b.T, b_scales, b_recipe).T


def _unscaled(x, scales, recipe):
    """x is [outer, inner]. Square blocks have their scales as [inner, outer], with padding."""
    if recipe == ScalingType.BlockWise128x128.value:
        scales = scales.T.repeat_interleave(BLOCK, 0)
    scales = scales.repeat_interleave(BLOCK, 1)
    return x.float() * scales[: len(x), : x.shape[1]]


CONTRACTS = {
    "mm": lambda given: _matmul(given.self, given.mat2),
    "bmm": lambda given: given.self @ given.mat2,
    "addmm": lambda given: _added(given, _matmul(given.mat1, given.mat2)),
    "addmm_": lambda given: _added(given, _matmul(given.mat1, given.mat2)),
    "baddbmm": lambda given: _added(given, given.batch1 @ given.batch2),
    "_foreach_norm": _norms,
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
    "_grouped_mm": lambda given: _grouped(given.self, given.mat2, given.offs),
    "_scaled_grouped_mm_v2": _scaled_grouped,
    "_scaled_mm_v2": lambda given: _scaled_product(given, given.self, given.mat2),
    "_scaled_addmm_": lambda given: _added(given, _scaled_product(given, given.mat1, given.mat2)),
}
