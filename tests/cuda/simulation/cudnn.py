"""A stand-in for cuDNN's attention, which cannot start without a GPU.

torch still chooses it as it would on an H100. Each operator here checks what cuDNN would, allocates
its results and launches one kernel.
"""

import warnings

import torch

_OVERRIDES = torch.library.Library("aten", "IMPL")


def stand_in():
    operators = {
        "_scaled_dot_product_cudnn_attention": _forward,
        "_scaled_dot_product_cudnn_attention_backward": _backward,
        "_cudnn_attention_forward": _forward,
        "_cudnn_attention_backward": _backward,
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of overriding a kernel
        for name, function in operators.items():
            _OVERRIDES.impl(name, function, "CUDA")


def _forward(query, key, value, *_, **__):
    """On [b, heads, s, d], or on packed documents as [tokens, heads, d]."""
    for x in (query, key, value):
        assert x.dtype in (torch.bfloat16, torch.float16), "cuDNN attends in half precision"
        assert x.stride(-1) == 1 and x.shape[-1] % 8 == 0, "cuDNN needs heads of whole 16 bytes"
    # The output's dimensions lie in memory in the order of the query's.
    order = sorted(range(query.dim()), key=lambda dimension: -query.stride(dimension))
    shape = (*query.shape[:-1], value.shape[-1])
    output = torch.empty_permuted(shape, order, dtype=query.dtype, device=query.device)
    if query.dim() == 4:
        log_sums = query.new_zeros(*query.shape[:-1], 1, dtype=torch.float32)
    else:
        log_sums = query.new_zeros(query.shape[1], query.shape[0], dtype=torch.float32)
    seed, offset = (query.new_empty((), dtype=torch.int64) for _ in range(2))
    return output, log_sums, None, None, query.shape[-2], key.shape[-2], seed, offset, None


def _backward(grad, query, key, value, *_, **__):
    return torch.zeros_like(query), torch.empty_like(key), torch.empty_like(value)
