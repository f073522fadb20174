"""The linear layer of a loaded model, whose weights get an ordinary `.grad` from autograd.

Without gradients it picks the quickest kernel. On a CPU, a step of generation has so few rows that
its time goes into reading the weights, and a plain matmul takes twice as long as that needs.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.kernels.matmul import ONEDNN_IS_FASTER, linear, matmul_dtype
from megatron_lite.torch_internals import onednn_linear

LARGE_WEIGHT = 2**17  # elements; a smaller one stays in the cache, and repays no special kernel
PACKED = "packed"  # the attribute of a weight that holds its `PackedWeight`, in generation
PACKED_ROWS = 128  # of an input; with more, the time goes into arithmetic and not into reading
# The most rows of an input for `_linear_by_blocks` and for `_linear_swapped`, as timed on Zen 5.
FEW_ROWS = 4
SOME_ROWS = 32
BLOCK_ROWS = 64  # of a block of the weight


def ordinary_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute x @ weight.T + bias: [..., in] -> [..., out]."""
    is_plain_tensor = type(weight) in (nn.Parameter, Tensor)  # and not, say, a quantized one
    if not x.is_cpu or not is_plain_tensor or x.dtype != weight.dtype:
        return F.linear(x, weight, bias)
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return _differentiable_linear(x, weight, bias)
    if not torch.is_inference_mode_enabled() or weight.numel() < LARGE_WEIGHT:
        return linear(x, weight, bias)

    packed = vars(weight).get(PACKED)
    if packed is not None and x.numel() <= PACKED_ROWS * x.shape[-1]:
        y = packed.linear(x, weight, _fp32_linear)
    elif x.dtype == torch.float32:
        y = _fp32_linear(x, weight)
    else:
        y = linear(x, weight)
    if bias is not None:
        y += bias
    return y


def _fp32_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Compute x @ weight.T by the kernel that is quickest on this CPU for so many rows."""
    rows = x.numel() // x.shape[-1]
    if not ONEDNN_IS_FASTER:
        return _linear_one_row(x, weight) if rows == 1 else linear(x, weight)
    if rows <= FEW_ROWS:
        return _linear_by_blocks(x, weight)
    if rows <= SOME_ROWS:
        return _linear_swapped(x, weight)
    return onednn_linear(x, weight)


def _differentiable_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute x @ weight.T + bias on a CPU, in fp32 if that has no instructions for the type."""
    if matmul_dtype(x.device, x.dtype) == x.dtype:
        return F.linear(x, weight, bias)
    if bias is not None:
        bias = bias.float()
    return F.linear(x.float(), weight.float(), bias).to(x.dtype)


def _linear_by_blocks(x: Tensor, weight: Tensor) -> Tensor:
    """Compute x @ weight.T for a few rows, as a batch of products with blocks of the weight.

    On AMD's CPUs this is the one form in which MKL reads the weight at nearly the memory's speed.
    """
    outputs, inputs = weight.shape
    count, rest = divmod(outputs, BLOCK_ROWS)
    if rest:
        last = F.linear(x, weight[-rest:])
        return torch.cat([_linear_by_blocks(x, weight[:-rest]), last], -1) if count else last

    columns = x.reshape(-1, inputs).T.expand(count, inputs, -1)
    y = torch.bmm(weight.reshape(count, BLOCK_ROWS, inputs), columns)  # [count, block, rows]
    if y.shape[2] > 1:
        y = y.permute(2, 0, 1).contiguous()
    return y.view(*x.shape[:-1], outputs)


def _linear_swapped(x: Tensor, weight: Tensor) -> Tensor:
    """Compute (weight @ x.T).T, for which oneDNN rearranges x and not the far larger weight."""
    columns = x.reshape(-1, x.shape[-1]).T.contiguous()
    y = onednn_linear(weight, columns.T)  # [out, rows]
    return y.T.contiguous().view(*x.shape[:-1], -1)


def _linear_one_row(x: Tensor, weight: Tensor) -> Tensor:
    """Compute x @ weight.T for a single row, on all of a CPU's threads.

    MKL may use one thread for a matrix-vector product, but it shares out a batch of them. So the
    weight is cut into a batch of smaller matrices.
    """
    batch_size = math.gcd(len(weight), torch.get_num_threads())
    matrices = weight.unflatten(0, (batch_size, -1))
    vectors = x.reshape(-1).expand(batch_size, 1, -1)
    return torch.bmm(vectors, matrices.mT).view(*x.shape[:-1], -1)
