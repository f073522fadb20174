"""The output projection and its cross-entropy, with the vocabulary split over the tensor ranks.

Each rank computes the logits of its shard of the vocabulary. The ranks exchange two numbers for
each token, and never the logits (Shoeybi et al., section 3, https://arxiv.org/abs/1909.08053).

The tokens are taken a chunk at a time. A chunk's gradients are computed straight after its loss, in
the forward pass, so that one buffer of logits serves all chunks. `kernels/cross_entropy.py` has the
arithmetic on a chunk.
"""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from megatron_lite.allocation import allocating
from megatron_lite.kernels.cross_entropy import (
    TokenLosses,
    backward_of_projection,
    chunk_tokens,
    logits_chunk,
    statistics_of,
)
from megatron_lite.kernels.matmul import matmul, upcast
from megatron_lite.parallel.collectives import Group
from megatron_lite.parallel.parameters import Parameter
from megatron_lite.parallel.tensor.region import TensorRegion
from megatron_lite.torch_internals import assert_on_device


class OutputLoss(NamedTuple):
    """A microbatch's losses. The first two are weighted sums over its tokens."""

    cross_entropy: Tensor  # its gradient includes the z-loss's, though its value does not
    z_loss: Tensor | None  # without its coefficient; None if that is 0
    token_losses: Tensor  # [s, b]: each token's cross-entropy, with no weight and no gradient


class ShardChunk(NamedTuple):
    """This rank's logits for a chunk of tokens, with what is known of each token."""

    tokens: slice  # of the microbatch's, flattened
    logits: Tensor  # [tokens, shard], before any soft cap; padding has the type's lowest value
    labels: Tensor  # counted from the shard's first column
    token_weights: Tensor
    log_sum_exp: Tensor  # over the full vocabulary


class Criterion(Protocol):
    """A loss whose gradient takes the place of the cross-entropy's and the z-loss's."""

    def overwrite_with_gradient(self, chunk: ShardChunk) -> None:
        """Replace the chunk's logits by the gradient of its tokens' weighted losses."""


@allocating("the logits")
def output_loss(
    hidden: Tensor,  # [s / t, b, h]
    weight: Parameter,  # [vocabulary / t, h]
    labels: Tensor,  # [s, b]
    token_weights: Tensor,  # [s, b]
    region: TensorRegion,
    cap: float = 0.0,
    z_coeff: float = 0.0,
    criterion: Criterion | None = None,
) -> OutputLoss:
    """Project `hidden` to logits, and return their weighted cross-entropy and z-loss.

    In training this adds the weight's gradient at once, so any scale belongs in `token_weights`.
    `cap` soft-caps the logits, and `z_coeff` is the z-loss's coefficient. 0 turns either off.
    A `criterion`, which is only for training, changes the gradient and not the values.
    """
    is_training = torch.is_grad_enabled()  # autograd turns this off inside a Function
    cross_entropy, z_loss, token_losses = _VocabParallelLoss.apply(
        hidden, weight, labels, token_weights, region, cap, z_coeff, criterion, is_training
    )
    return OutputLoss(cross_entropy, z_loss, token_losses.view(labels.shape))


class _VocabParallelLoss(torch.autograd.Function):
    """Computes the loss and its gradients in forward, and hands over the input's in backward."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Parameter,
        labels: Tensor,
        token_weights: Tensor,
        region: TensorRegion,
        cap: float,
        z_coeff: float,
        criterion: Criterion | None,
        is_training: bool,
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        all_tokens = region.f_forward(hidden).wait()  # the projection is column-parallel
        x = upcast(all_tokens).flatten(0, -2)  # [tokens, h]
        table = upcast(weight)
        shard = weight.spec.boxes[0]  # this rank's part of the vocabulary, without its padding
        labels = labels.flatten() - shard.start[0]
        token_weights = token_weights.flatten()

        partial_grad_x = torch.empty_like(x, dtype=hidden.dtype)
        chunk_size = min(len(x), chunk_tokens(x.device, x.itemsize))
        buffer = x.new_empty(chunk_size, len(table))
        results: list[TokenLosses] = []
        for start in range(0, len(x), chunk_size):
            tokens = slice(start, start + chunk_size)
            inputs = x[tokens]
            weights = token_weights[tokens]
            grad_inputs = partial_grad_x[tokens]
            logits = shard_logits(inputs, table, shard.shape[0], buffer[: len(inputs)])
            if criterion is None:
                chunk = logits_chunk(logits, labels[tokens], cap, z_coeff)
                losses = _losses_over_ranks(chunk.forward(), region.group)
                if is_training:
                    chunk.backward(losses, weights, inputs, table, grad_inputs, weight.main_grad)
            else:
                statistics = statistics_of(logits, labels[tokens], cap)
                losses = _losses_over_ranks(statistics, region.group)
                criterion.overwrite_with_gradient(
                    ShardChunk(tokens, logits, labels[tokens], weights, losses.log_sum_exp)
                )
                backward_of_projection(logits, inputs, table, grad_inputs, weight.main_grad)
            results.append(losses)

        if is_training:
            grad_hidden = region.f_backward(partial_grad_x.view(all_tokens.shape)).wait()
            ctx.save_for_backward(grad_hidden)
        ctx.set_materialize_grads(False)

        z_loss = None
        if z_coeff:
            log_sum_exp = torch.cat([result.log_sum_exp for result in results])
            z_loss = (log_sum_exp.square() * token_weights).sum()
        cross_entropy = torch.cat([result.cross_entropy for result in results])
        ctx.mark_non_differentiable(cross_entropy)
        return (cross_entropy * token_weights).sum(), z_loss, cross_entropy

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *no_grads: None) -> tuple[Tensor | None, ...]:
        assert_on_device(grad == 1, "this loss cannot be scaled; scale its token_weights")
        (grad_hidden,) = ctx.saved_tensors
        return grad_hidden, None, None, None, None, None, None, None, None


def shard_logits(x: Tensor, table: Tensor, columns: int, spare: Tensor | None = None) -> Tensor:
    """Compute x @ table.T, in `spare` if it is given. Past `columns`, the table is padding."""
    logits = matmul(x, table.T, spare)
    # Padding takes no probability. Minus infinity would make NaNs of a shard of padding.
    logits[:, columns:] = torch.finfo(logits.dtype).min
    return logits


def gathered(x: Tensor, group: Group) -> Tensor:
    """All-gather each rank's `x`, along a new first dimension."""
    if group.handle is None:
        return x.unsqueeze(0)
    by_rank = x.new_empty(group.size, *x.shape)
    group.all_gather(by_rank, x.unsqueeze(0)).wait()
    return by_rank


def _losses_over_ranks(statistics: Tensor, group: Group) -> TokenLosses:
    """Combine the statistics of each rank's logits into losses over the full vocabulary.

    `statistics` is [2, tokens]: the log-sum-exp of this rank's logits, and the label's logit, which
    is 0 on every rank but the one that holds it.
    """
    log_sum_exp, label_logit = statistics
    if group.handle is not None:
        by_rank = gathered(statistics, group)
        log_sum_exp = by_rank[:, 0].logsumexp(0)
        label_logit = by_rank[:, 1].sum(0)
    return TokenLosses(log_sum_exp, cross_entropy=log_sum_exp - label_logit)
