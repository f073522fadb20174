"""Attention with sinks, from any kernel that gives each query's log-sum-exp.

A head's sink is one more logit in each of its softmaxes, which has no value. So it only shrinks the
usual output y, to y * sigmoid(log-sum-exp - sink). A kernel's backward pass recomputes the weights
from the log-sum-exp, and takes the softmax's common term from the output. Handed the shrunk output,
and the log-sum-exp with the sink in it, that same pass gives the gradients of q, k and v.

OpenAI, "gpt-oss-120b & gpt-oss-20b Model Card" (2025), https://arxiv.org/abs/2508.10925
"""

from typing import Any

import torch
from torch import Tensor

from megatron_lite.kernels import blocked_attention
from megatron_lite.kernels.operators import opaque, traced
from megatron_lite.torch_internals import ATTENTION_PASSES, AttentionCall

_PASSES = ATTENTION_PASSES | {"blocked": blocked_attention.PASSES}


@traced
def attend_with_sinks(
    kernel: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor,
    mask: Tensor | None,
    longest: int,
    rate: float,
    scale: float,
    window: int,
) -> Tensor:
    """Run the kernel of this name with sinks [heads]. `AttentionCall` describes the rest."""
    return _WithSinks.apply(kernel, q, k, v, sinks, mask, longest, rate, scale, window)


class _WithSinks(torch.autograd.Function):
    """A kernel's two passes, with the sinks applied between them."""

    @staticmethod
    def forward(
        ctx: Any,
        kernel: str,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor,
        mask: Tensor | None,
        *numbers: Any,
    ) -> Tensor:
        y, log_sum_exp, seeds = _PASSES[kernel].forward(AttentionCall(q, k, v, mask, *numbers))
        logits = sinks.float().unsqueeze(1)  # [heads, 1]
        share_of_keys = _by_query(log_sum_exp - logits, y).sigmoid()
        y = (y * share_of_keys.unsqueeze(-1)).to(y.dtype)
        log_sum_exp = _log_sum_exp_with_sinks(log_sum_exp, logits)
        ctx.save_for_backward(q, k, v, mask, sinks, y, log_sum_exp, *seeds)
        ctx.kernel = kernel
        ctx.numbers = numbers
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, mask, sinks, y, log_sum_exp, *seeds = ctx.saved_tensors
        call = AttentionCall(q, k, v, mask, *ctx.numbers)
        grad_q, grad_k, grad_v = _PASSES[ctx.kernel].backward(call, grad, y, log_sum_exp, seeds)

        share_of_sink = _by_query(sinks.float().unsqueeze(1) - log_sum_exp, y).exp()
        terms = share_of_sink * (grad.float() * y).sum(-1)  # [..., s, heads]
        grad_sinks = -terms.flatten(0, -2).sum(0).to(sinks.dtype)
        return None, grad_q, grad_k, grad_v, grad_sinks, None, None, None, None, None


def _fake_log_sum_exp(log_sum_exp: Tensor, logits: Tensor) -> Tensor:
    return log_sum_exp.new_empty(log_sum_exp.shape)


@opaque(_fake_log_sum_exp)
def _log_sum_exp_with_sinks(log_sum_exp: Tensor, logits: Tensor) -> Tensor:
    """Add the sinks' logits to each query's log-sum-exp, and return it contiguous.

    The backward kernels ignore its strides. A user's own `torch.compile` of a loaded model lacks
    our options, and would pad the rows of a result that it computed itself.
    """
    return log_sum_exp.logaddexp(logits).contiguous()


def _by_query(x: Tensor, y: Tensor) -> Tensor:
    """Lay out x [..., heads, s or more] as [..., s, heads], to go with y [..., s, heads, d]."""
    return x[..., : y.shape[-3]].mT
