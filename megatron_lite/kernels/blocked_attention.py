"""Causal attention a tile at a time, so that a tile's scores stay in the cache between matmuls.

This is the kernel for CPUs, and for what no fused GPU kernel takes. As in FlashAttention (Dao et
al., https://arxiv.org/abs/2205.14135), backward recomputes the attention weights from each query's
log-sum-exp, so memory is linear in the sequence, with or without dropout.

A tile has a few heads. Forward, it is a block of queries with the keys up to it. Backward, it is a
block of keys with the queries from it on, so that only the queries' gradient has to be accumulated.
The masked half is never computed, nor what lies outside a sliding window.

The two operators hand their work to the C++ kernel wherever that takes it. They count the heads of
all samples together, and their arguments are:

    q            [heads, s, d], already divided by the square root of d
    k, v         [groups, s, d]; with GQA there are fewer groups than heads
    rules        [2 or 4, heads, s], int32: see FIRST_KEY below
    keep_rate    1 - the dropout rate
    output       [s, heads, d]
    log_sum_exp  [heads, s], fp32
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_lite.kernels import native
from megatron_lite.kernels.compiler import exp_, kernel
from megatron_lite.kernels.dropout import fold, threshold_of
from megatron_lite.kernels.matmul import matmul_fp32, upcast
from megatron_lite.kernels.operators import custom_op, opaque
from megatron_lite.torch_internals import AttentionCall, AttentionPasses

# The rows of `rules`, which describe each query's mask. The last two exist only with dropout.
FIRST_KEY = 0  # the position of the first key that it sees
LAST_KEY = 1  # that of the last, which is its own position
DROPOUT_KEY = 2  # from which its dropout mask is hashed
DROPOUT_THRESHOLD = 3  # a weight whose hash is below this is dropped


class TileSize(NamedTuple):
    """The limits on one tile of attention's scores."""

    positions: int  # in its block
    scores: int  # in all of its heads together


CPU_TILE = TileSize(positions=128, scores=2**21)
GPU_TILE = TileSize(positions=1024, scores=2**26)


class _Tile(NamedTuple):
    """A part of the matrix of scores that is computed at once."""

    heads: slice
    queries: slice
    keys: slice


def blocked_attention(
    q: Tensor,  # [b, heads, s, d]
    k: Tensor,  # [b, groups, s, d]
    v: Tensor,  # [b, groups, s, value's d]
    starts: Tensor | None,  # [b, s]: where each token's document starts
    row_keys: Tensor | None,  # [b, heads, s]: dropout's keys
    rate: float,
    window: int = 0,
) -> Tensor:
    """Compute causal attention without holding all its scores. Returns [s, b, heads, d]."""
    b, heads, s, _ = q.shape
    q, k, v, rules = operands_of(q, k, v, starts, row_keys, rate, window)
    output, _ = _attention(q, k, v, rules, 1 - rate, window or s)
    return output.view(s, b, heads, -1)


def operands_of(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: Tensor | None,
    row_keys: Tensor | None,
    rate: float,
    window: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Turn the arguments of `blocked_attention` into the operators' q, k, v and rules."""
    rules = _mask_rules(q, starts, row_keys, rate, window)
    q, k, v = (x.flatten(0, 1).contiguous() for x in (q * q.shape[3] ** -0.5, k, v))
    return q, k, v, rules


def largest_scores(q: Tensor, k: Tensor, starts: Tensor | None, window: int) -> Tensor:
    """Find each head's largest visible score in all samples, from `blocked_attention`'s inputs."""
    b, heads, s, _ = q.shape
    q, k, _, rules = operands_of(q, k, k, starts, None, 0.0, window)
    return _largest_scores(q, k, rules, window or s).view(b, heads, s).amax((0, 2))


def _mask_rules(
    q: Tensor, starts: Tensor | None, row_keys: Tensor | None, rate: float, window: int
) -> Tensor:
    """Describe causality, documents, the window and dropout by a few integers for each query."""
    b, heads, s, _ = q.shape
    last_key = torch.arange(s, dtype=torch.int32, device=q.device).expand(b, heads, s)
    if starts is None:
        first_key = torch.zeros_like(last_key)
    else:
        first_key = starts.unsqueeze(1).expand(b, heads, s)
    if window:
        first_key = first_key.maximum(last_key - (window - 1))
    rules = [first_key, last_key]
    if row_keys is not None:
        rules += [row_keys, torch.full_like(last_key, threshold_of(rate))]
    return torch.stack(rules).flatten(1, 2)


@custom_op
def _attention(
    q: Tensor, k: Tensor, v: Tensor, rules: Tensor, keep_rate: float, window: int
) -> tuple[Tensor, Tensor]:
    """Attention's forward pass. Returns the output, and each query's log-sum-exp."""
    if native.takes_attention(q):
        return native.attend(q, k, v, rules, keep_rate)
    output, log_sum_exp = _empty_results(q, k, v)
    q, k, v = (upcast(_repeat_for_heads(x, len(q))) for x in (q, k, v))
    for heads, queries, keys in _tiles(q, window, backward=False):
        scores = q[heads, queries] @ k[heads, keys].mT
        tile_rules = _cut(rules.unbind(), heads, queries)
        key_positions = rules[LAST_KEY, heads, keys]
        weights, row_sum, row_max = _forward_weights(scores, key_positions, *tile_rules)
        log_sum_exp[heads, queries] = row_max + row_sum.log()
        # In fp32, since fp16 could overflow before the division.
        mixed = matmul_fp32(weights, v[heads, keys]).div_(keep_rate * row_sum.unsqueeze(2))
        output[queries, heads] = mixed.transpose(0, 1)
    return output, log_sum_exp


@custom_op
def _attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rules: Tensor,
    output: Tensor,
    log_sum_exp: Tensor,
    keep_rate: float,
    window: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Attention's backward pass. Returns the gradients of q, k and v."""
    arguments = (grad, q, k, v, rules, output, log_sum_exp, keep_rate)
    if native.takes_attention(q):
        grad_q, grad_k, grad_v = native.attend_backward(*arguments)
    else:
        grad_q, grad_k, grad_v = _backward_in_tiles(*arguments, window)
    return grad_q.to(q.dtype), _sum_over_group(grad_k, k), _sum_over_group(grad_v, v)


def _backward_in_tiles(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rules: Tensor,
    output: Tensor,
    log_sum_exp: Tensor,
    keep_rate: float,
    window: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute the gradients of q, k and v in PyTorch, with those of k and v for each query head."""
    k = _repeat_for_heads(k, len(q))
    v = _repeat_for_heads(v, len(q))
    grad_q = q.new_zeros(q.shape, dtype=torch.float32)
    grad_k = k.new_empty(k.shape)
    grad_v = v.new_empty(v.shape)
    delta, grad = _delta_and_gradient(grad, output, log_sum_exp.new_full((), keep_rate))
    grad, q, k, v = (upcast(x) for x in (grad, q, k, v))
    for heads, queries, keys in _tiles(q, window, backward=True):
        tile_q, tile_grad = _cut([q, grad], heads, queries)
        per_query = _cut([log_sum_exp, delta, *rules], heads, queries)
        tile_k, tile_v = _cut([k, v], heads, keys)
        weights, grad_scores = _backward_weights(
            tile_k @ tile_q.mT, tile_v @ tile_grad.mT, *per_query
        )
        grad_k[heads, keys] = grad_scores @ tile_q
        grad_v[heads, keys] = weights @ tile_grad
        grad_q[heads, queries].add_(grad_scores.mT @ tile_k)
    return grad_q, grad_k, grad_v


def _fake_largest_scores(q: Tensor, *rest: object) -> Tensor:
    return q.new_empty(q.shape[:2], dtype=torch.float32)


@opaque(_fake_largest_scores)
def _largest_scores(q: Tensor, k: Tensor, rules: Tensor, window: int) -> Tensor:
    """Find each query's largest score, as [heads, s]."""
    largest = _fake_largest_scores(q)
    q, k = (upcast(_repeat_for_heads(x, len(q))) for x in (q, k))
    for heads, queries, keys in _tiles(q, window, backward=False):
        scores = q[heads, queries] @ k[heads, keys].mT
        largest[heads, queries] = _largest_in_tile(scores, *_cut(rules.unbind(), heads, queries))
    return largest


def _tiles(q: Tensor, window: int, backward: bool) -> Iterator[_Tile]:
    """Cover the visible scores with tiles: by blocks of queries, or in backward of keys."""
    head_count, s, _ = q.shape
    limit = CPU_TILE if q.is_cpu else GPU_TILE
    for start in range(0, s, limit.positions):
        stop = min(s, start + limit.positions)
        if backward:
            keys = slice(start, stop)
            queries = slice(start, min(s, stop + window - 1))
            span = queries.stop - queries.start
        else:
            queries = slice(start, stop)
            keys = slice(max(0, start - window + 1), stop)
            span = keys.stop - keys.start
        tile_count = math.ceil(head_count * limit.positions * span / limit.scores)
        # An even number, for the threads to share.
        heads_per_tile = math.ceil(head_count / tile_count / 2) * 2
        for head in range(0, head_count, heads_per_tile):
            yield _Tile(slice(head, head + heads_per_tile), queries, keys)


def _cut(tensors: Sequence[Tensor], heads: slice, positions: slice) -> list[Tensor]:
    """Copy one tile's heads and positions out of each tensor, contiguously."""
    return [x[heads, positions].clone(memory_format=torch.contiguous_format) for x in tensors]


def _repeat_for_heads(x: Tensor, heads: int) -> Tensor:
    """Repeat GQA's keys or values so that each query head has its own."""
    if len(x) == heads:
        return x
    return x.repeat_interleave(heads // len(x), 0)


def _sum_over_group(terms: Tensor, like: Tensor) -> Tensor:
    """Add up the adjacent terms of each key-value head's gradient, to the shape of `like`."""
    if len(terms) != len(like):
        terms = terms.view(len(like), -1, *terms.shape[1:]).sum(1)
    return terms.to(like.dtype)


@kernel
def _forward_weights(
    scores: Tensor, key_positions: Tensor, *rules: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute the softmax's numerators for a tile of scores [heads, queries, keys].

    Returns them after dropout, and each query's denominator and largest score.

    The keys' positions [heads, keys] are read from memory, as in backward. Compiled for a GPU, a
    sum with the tile's size is in int64 whatever its type, and would hash to other dropout masks.
    """
    query_rules = [rule.unsqueeze(2) for rule in rules]
    key_positions = key_positions.unsqueeze(1)
    masked = _apply_mask(scores, key_positions, query_rules)
    row_max = masked.amax(2)
    weights = exp_(masked - row_max.unsqueeze(2))
    dropped = _apply_dropout(weights, key_positions, query_rules)
    return dropped.to(scores.dtype), weights.sum(2), row_max


@kernel
def _largest_in_tile(scores: Tensor, *rules: Tensor) -> Tensor:
    """Find each query's largest visible score in a tile [heads, queries, keys]."""
    query_rules = [rule.unsqueeze(2) for rule in rules]
    return _apply_mask(scores, _key_positions(scores, query_rules), query_rules).amax(2)


@kernel
def _backward_weights(
    scores: Tensor, grad_weights: Tensor, log_sum_exp: Tensor, delta: Tensor, *rules: Tensor
) -> tuple[Tensor, Tensor]:
    """Recompute the attention weights of a tile of scores [heads, keys, queries].

    Returns them after dropout, and the gradient of the scores.
    """
    query_rules = [rule.unsqueeze(1) for rule in rules]
    # The tile's keys have the positions of its first queries.
    key_positions = query_rules[LAST_KEY][..., : scores.shape[1]].mT
    weights = exp_(_apply_mask(scores, key_positions, query_rules) - log_sum_exp.unsqueeze(1))
    dropped = _apply_dropout(weights, key_positions, query_rules)
    grad_scores = dropped * grad_weights - weights * delta.unsqueeze(1)
    return dropped.to(scores.dtype), grad_scores.to(scores.dtype)


@kernel
def _delta_and_gradient(grad: Tensor, output: Tensor, keep_rate: Tensor) -> tuple[Tensor, Tensor]:
    """Prepare the output's gradient [s, heads, d] for the tiles of backward.

    Returns FlashAttention's D [heads, s], each query's sum of weights times their gradients, and
    the gradient as [heads, s, d] with dropout's scale.
    """
    grad = grad.transpose(0, 1)
    output = output.transpose(0, 1)
    delta = (grad.float() * output).sum(2)
    return delta, (grad / keep_rate).contiguous()


def _key_positions(scores: Tensor, rules: list[Tensor]) -> Tensor:
    """The positions of the keys in a forward tile, whose last key is its last query's."""
    key_count = scores.shape[2]
    numbers = torch.arange(key_count, dtype=torch.int32, device=scores.device)
    return numbers + (rules[LAST_KEY][:, -1:] - (key_count - 1))


def _apply_mask(scores: Tensor, key_positions: Tensor, rules: list[Tensor]) -> Tensor:
    """Return scores in fp32, with minus infinity where the query does not see the key."""
    is_visible = (key_positions >= rules[FIRST_KEY]) & (key_positions <= rules[LAST_KEY])
    return torch.where(is_visible, scores.float(), -torch.inf)


def _apply_dropout(weights: Tensor, key_positions: Tensor, rules: list[Tensor]) -> Tensor:
    """Zero the attention weights that dropout drops, without rescaling the others."""
    has_dropout = len(rules) > DROPOUT_KEY
    if not has_dropout:
        return weights
    is_kept = fold(rules[DROPOUT_KEY], key_positions) >= rules[DROPOUT_THRESHOLD]
    return torch.where(is_kept, weights, 0)


# The rest of this file joins the two operators to autograd and to the compiler.


def _empty_results(q: Tensor, k: Tensor, v: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    """Allocate the output and the log-sum-exp. This is also forward's fake implementation."""
    heads, s, _ = q.shape
    return q.new_empty(s, heads, v.shape[2]), q.new_empty(heads, s, dtype=torch.float32)


def _fake_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: object
) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, rules, keep_rate, window = inputs
    ctx.save_for_backward(q, k, v, rules, *output)
    ctx.keep_rate = keep_rate
    ctx.window = window


def _backward(ctx: Any, grad: Tensor, grad_log_sum_exp: Tensor) -> tuple[Tensor | None, ...]:
    gradients = _attention_backward(grad, *ctx.saved_tensors, ctx.keep_rate, ctx.window)
    return *gradients, None, None, None


torch.library.register_fake(_attention, _empty_results)
torch.library.register_autograd(_attention, _backward, setup_context=_save_for_backward)
torch.library.register_fake(_attention_backward, _fake_backward)


def _forward_pass(call: AttentionCall) -> tuple[Tensor, Tensor, list[Tensor]]:
    window = call.window or call.longest
    output, log_sum_exp = _attention(call.q, call.k, call.v, call.mask, 1 - call.rate, window)
    return output, log_sum_exp, []


def _backward_pass(
    call: AttentionCall, grad: Tensor, y: Tensor, log_sum_exp: Tensor, seeds: list[Tensor]
) -> Sequence[Tensor]:
    saved = (call.q, call.k, call.v, call.mask, y, log_sum_exp)
    return _attention_backward(grad, *saved, 1 - call.rate, call.window or call.longest)


PASSES = AttentionPasses(_forward_pass, _backward_pass)  # for attention_sinks.py
