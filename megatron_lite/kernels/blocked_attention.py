"""Causal attention a tile at a time, so that a tile's scores stay in the cache between products.

A tile has a few heads. Forward, it is a block of queries with the keys up to it. Backward, it is a
block of keys with the queries from it on, so that only the queries' gradient has to be added up.
The masked half is never computed, nor what lies outside a window. Backward finds the weights again
from each query's log-sum-exp, so memory is linear in the sequence, with or without dropout.

The two operators here hand their work to the C++ kernel wherever that takes it.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from megatron_lite.kernels import native
from megatron_lite.kernels.compiler import exp_, kernel
from megatron_lite.kernels.dropout import fold, threshold_of
from megatron_lite.kernels.matmul import matmul_fp32, upcast

CPU_TILE, GPU_TILE = (128, 2**21), (1024, 2**26)  # positions in a block, and scores in all
FIRST, LAST, KEY, THRESHOLD = range(4)  # a query's rules: the keys it sees, and how to drop them


def blocked_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: Tensor | None,
    row_keys: Tensor | None,
    rate: float,
    window: int = 0,
) -> Tensor:
    """q: [b, heads, s, d]; k, v: [b, groups, s, d]; starts: [b, s]; row_keys: [b, heads, s]
    -> [s, b, heads, d]"""
    b, heads, s, d = q.shape
    last = torch.arange(s, dtype=torch.int32, device=q.device).expand(b, heads, s)
    first = torch.zeros_like(last) if starts is None else starts.unsqueeze(1).expand(b, heads, s)
    first = first.maximum(last - (window - 1)) if window else first
    dropout = [] if row_keys is None else [row_keys, torch.full_like(last, threshold_of(rate))]
    rules = torch.stack([first, last, *dropout]).flatten(1, 2)
    q, k, v = (x.flatten(0, 1).contiguous() for x in (q * d**-0.5, k, v))
    return _attention(q, k, v, rules, 1 - rate, window or s)[0].view(s, b, heads, -1)


def _tiles(q: Tensor, window: int, backward: bool) -> Iterator[tuple[slice, slice, slice]]:
    """Each tile's heads, its block, and the positions that the block meets."""
    heads, s, _ = q.shape
    size, scores = CPU_TILE if q.is_cpu else GPU_TILE
    for start in range(0, s, size):
        block = slice(start, min(s, start + size))
        ahead = slice(start, min(s, block.stop + window - 1))
        met = ahead if backward else slice(max(0, start - window + 1), block.stop)
        tiles = math.ceil(heads * size * (met.stop - met.start) / scores)
        step = math.ceil(heads / tiles / 2) * 2  # an even number, for the threads to share
        for head in range(0, heads, step):
            yield slice(head, head + step), block, met


def _masked(scores: Tensor, keys: Tensor, rules: list[Tensor]) -> Tensor:
    return torch.where((keys >= rules[FIRST]) & (keys <= rules[LAST]), scores.float(), -torch.inf)


def _dropped(weights: Tensor, keys: Tensor, rules: list[Tensor]) -> Tensor:
    if len(rules) <= KEY:
        return weights
    return torch.where(fold(rules[KEY], keys) >= rules[THRESHOLD], weights, 0)


@kernel
def _weights(scores: Tensor, *rules: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """[heads, queries, keys] -> the weights before their division, their total, the top score.
    The last key has the last query's position."""
    columns = [rule.unsqueeze(2) for rule in rules]
    keys = torch.arange(scores.shape[2], dtype=torch.int32, device=scores.device)
    keys = keys + (columns[LAST][:, -1:] - (scores.shape[2] - 1))
    masked = _masked(scores, keys, columns)
    top = masked.amax(2)
    weights = exp_(masked - top.unsqueeze(2))
    return _dropped(weights, keys, columns).to(scores.dtype), weights.sum(2), top


@kernel
def _weights_and_gradient(
    scores: Tensor, grad_weights: Tensor, log_sum: Tensor, grad_sum: Tensor, *rules: Tensor
) -> tuple[Tensor, Tensor]:
    """[heads, keys, queries]. The first query has the first key's position."""
    rows = [rule.unsqueeze(1) for rule in rules]
    keys = rows[LAST][..., : scores.shape[1]].mT
    weights = exp_(_masked(scores, keys, rows) - log_sum.unsqueeze(1))
    dropped = _dropped(weights, keys, rows)
    grad_scores = dropped * grad_weights - weights * grad_sum.unsqueeze(1)
    return dropped.to(scores.dtype), grad_scores.to(scores.dtype)


@kernel
def _gradient_by_head(grad: Tensor, output: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
    """[s, heads, d] -> each query's sum of weights times their gradients, and [heads, s, d]"""
    grad, output = grad.transpose(0, 1), output.transpose(0, 1)
    return (grad.float() * output).sum(2), (grad / kept).contiguous()


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    return x if len(x) == heads else x.repeat_interleave(heads // len(x), 0)


def _cut(tensors: list[Tensor], heads: slice, positions: slice) -> list[Tensor]:
    return [x[heads, positions].clone(memory_format=torch.contiguous_format) for x in tensors]


@torch.library.custom_op("megatron_lite::attention", mutates_args=())
def _attention(
    q: Tensor, k: Tensor, v: Tensor, rules: Tensor, kept: float, window: int
) -> tuple[Tensor, Tensor]:
    if native.takes_attention(q):
        return native.attend(q, k, v, rules, kept)
    output, log_sum = _empty_results(q, k, v)
    q, k, v = (upcast(_for_each_head(x, len(q))) for x in (q, k, v))
    for heads, queries, keys in _tiles(q, window, backward=False):
        scores = q[heads, queries] @ k[heads, keys].mT
        weights, total, top = _weights(scores, *_cut([*rules], heads, queries))
        log_sum[heads, queries] = top + total.log()
        # In fp32, since fp16 could overflow before the division.
        mixed = matmul_fp32(weights, v[heads, keys]).div_(kept * total.unsqueeze(2))
        output[queries, heads] = mixed.transpose(0, 1)
    return output, log_sum


@torch.library.custom_op("megatron_lite::attention_backward", mutates_args=())
def _attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rules: Tensor,
    output: Tensor,
    log_sum: Tensor,
    kept: float,
    window: int,
) -> tuple[Tensor, Tensor, Tensor]:
    given = grad, q, k, v, rules, output, log_sum, kept
    is_fused = native.takes_attention(q)
    terms = native.attend_backward(*given) if is_fused else _backward_in_tiles(*given, window)
    grad_q, grad_k, grad_v = (
        (x if len(x) == len(like) else x.view(len(like), -1, *x.shape[1:]).sum(1)).to(like.dtype)
        for x, like in zip(terms, (q, k, v), strict=True)
    )
    return grad_q, grad_k, grad_v


def _backward_in_tiles(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rules: Tensor,
    output: Tensor,
    log_sum: Tensor,
    kept: float,
    window: int,
) -> tuple[Tensor, Tensor, Tensor]:
    k, v = _for_each_head(k, len(q)), _for_each_head(v, len(q))
    grad_q = q.new_zeros(q.shape, dtype=torch.float32)
    grad_k, grad_v = k.new_empty(k.shape), v.new_empty(v.shape)
    grad_sum, grad = _gradient_by_head(grad, output, log_sum.new_full((), kept))
    grad, q, k, v = (upcast(x) for x in (grad, q, k, v))
    for heads, keys, queries in _tiles(q, window, backward=True):
        its_q, its_grad, *rest = _cut([q, grad, log_sum, grad_sum, *rules], heads, queries)
        its_k, its_v = _cut([k, v], heads, keys)
        weights, grad_scores = _weights_and_gradient(its_k @ its_q.mT, its_v @ its_grad.mT, *rest)
        grad_k[heads, keys], grad_v[heads, keys] = grad_scores @ its_q, weights @ its_grad
        grad_q[heads, queries].add_(grad_scores.mT @ its_k)
    return grad_q, grad_k, grad_v


def _empty_results(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    heads, s, _ = q.shape
    return q.new_empty(s, heads, v.shape[2]), q.new_empty(heads, s, dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.kept, ctx.window = inputs
    ctx.save_for_backward(*tensors, *output)


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_attention_backward(grad, *ctx.saved_tensors, ctx.kept, ctx.window), None, None, None


_attention.register_fake(_empty_results)
_attention.register_autograd(_backward, setup_context=_save)
_attention_backward.register_fake(lambda _, *given: tuple(x.new_empty(x.shape) for x in given[:3]))
