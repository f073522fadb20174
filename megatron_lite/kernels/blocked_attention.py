"""Causal attention a tile at a time: a few heads, and a block of queries with the keys up to it.

A tile's scores stay in the cache between its matrix products, and the masked half is never
computed. Backward computes the scores again from each row's log-sum-exp, so memory is linear in the
sequence, with or without dropout.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from megatron_lite.kernels.compiler import kernel
from megatron_lite.kernels.dropout import kept, threshold_of
from megatron_lite.kernels.matmul import product, widened

CPU_TILE, GPU_TILE = (128, 2**21), (1024, 2**26)  # queries, and scores in all


def blocked_attention(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor | None, row_keys: Tensor | None, rate: float
) -> Tensor:
    """q, k, v: [b, heads, s, d]; starts: [b, s]; row_keys: [b, heads, s]."""
    b, heads, s, d = q.shape
    last = torch.arange(s, dtype=torch.int32, device=q.device).expand(b, heads, s)
    first = torch.zeros_like(last) if starts is None else starts.unsqueeze(1).expand(b, heads, s)
    # What a row needs besides its scores: the keys that it sees, and how to drop them.
    facts = [first, last]
    if row_keys is not None:
        facts += [row_keys, torch.full_like(last, threshold_of(rate))]
    rows = torch.stack(facts, -1).flatten(0, 1)
    q, k, v = (x.flatten(0, 1).contiguous() for x in (q * d**-0.5, k, v))
    output = _attention(q, k, v, rows)[0].view(b, heads, s, d)
    return output * (1 / (1 - rate)) if rate else output


def _tiles(q: Tensor) -> Iterator[tuple[tuple[slice, slice], tuple[slice, slice]]]:
    """Indexes into [heads, s] of each tile's queries and of its keys."""
    heads, s, _ = q.shape
    queries, scores = CPU_TILE if q.is_cpu else GPU_TILE
    for start in range(0, s, queries):
        stop = min(s, start + queries)
        tiles = math.ceil(heads * (stop - start) * stop / scores)
        step = math.ceil(heads / tiles / 2) * 2  # an even number, for the threads to share
        for head in range(0, heads, step):
            some = slice(head, head + step)
            yield (some, slice(start, stop)), (some, slice(0, stop))


def _masked(scores: Tensor, rows: Tensor) -> Tensor:
    columns = torch.arange(scores.shape[1], dtype=torch.int32, device=scores.device)
    seen = (columns >= rows[:, 0:1]) & (columns <= rows[:, 1:2])
    return torch.where(seen, scores.float(), -torch.inf)


def _dropped(x: Tensor, rows: Tensor) -> Tensor:
    if rows.shape[1] == 2:
        return x
    return torch.where(kept(rows[:, 2], x.shape[1], rows[:, 3:4]), x, 0)


@kernel
def _weights(scores: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Attention weights before their division by the total, that total, and the top score."""
    masked = _masked(scores, rows)
    top = masked.amax(1, keepdim=True)
    weights = (masked - top).exp()
    return _dropped(weights, rows).to(scores.dtype), weights.sum(1), top


@kernel
def _weights_and_gradient(
    scores: Tensor, grad_weights: Tensor, rows: Tensor, sums: Tensor
) -> tuple[Tensor, Tensor]:
    weights = (_masked(scores, rows) - sums[:, 0:1]).exp()
    dropped = _dropped(weights, rows)
    grad_scores = dropped * grad_weights - weights * sums[:, 1:2]
    return dropped.to(scores.dtype), grad_scores.to(scores.dtype)


def _matrix(tile: Tensor) -> Tensor:
    """[heads, queries, n] -> [rows, n]"""
    return tile.contiguous().flatten(0, 1)


@torch.library.custom_op("megatron_lite::attention", mutates_args=())
def _attention(q: Tensor, k: Tensor, v: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    dtype = q.dtype
    q, k, v = widened(q), widened(k), widened(v)
    output = torch.empty_like(q, dtype=torch.float32)  # before its division, fp16 could overflow
    totals, tops = (q.new_empty(q.shape[:2], dtype=torch.float32) for _ in range(2))
    for queries, keys in _tiles(q):
        scores = torch.bmm(q[queries], k[keys].mT)  # [heads, queries, keys]
        weights, *sums = _weights(_matrix(scores), _matrix(rows[queries]))
        totals[queries], tops[queries] = (x.view(scores.shape[:2]) for x in sums)
        output[queries] = product(weights.view_as(scores), v[keys])
    return output.div_(totals.unsqueeze(-1)).to(dtype), tops + totals.log()


@torch.library.custom_op("megatron_lite::attention_backward", mutates_args=())
def _attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, rows: Tensor, output: Tensor, log_sum: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    grad_q = q.new_empty(q.shape)
    grad_k, grad_v = (x.new_zeros(x.shape, dtype=torch.float32) for x in (k, v))
    sums = torch.stack([log_sum, (grad.float() * output).sum(-1)], -1)
    grad, q, k, v = (widened(x) for x in (grad.contiguous(), q, k, v))
    for queries, keys in _tiles(q):
        scores = torch.bmm(q[queries], k[keys].mT)
        grad_weights = torch.bmm(grad[queries], v[keys].mT)
        tiles = map(_matrix, (scores, grad_weights, rows[queries], sums[queries]))
        weights, grad_scores = (x.view_as(scores) for x in _weights_and_gradient(*tiles))
        grad_q[queries] = torch.bmm(grad_scores, k[keys])
        grad_k[keys].add_(torch.bmm(grad_scores.mT, q[queries]))
        grad_v[keys].add_(torch.bmm(weights.mT, grad[queries]))
    return grad_q, grad_k.to(grad_q.dtype), grad_v.to(grad_q.dtype)


def _empty_results(q: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs, *output)


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_attention_backward(grad, *ctx.saved_tensors), None


_attention.register_fake(_empty_results)
_attention.register_autograd(_backward, setup_context=_save)
_attention_backward.register_fake(lambda _, q, *rest: tuple(q.new_empty(q.shape) for _ in "qkv"))
