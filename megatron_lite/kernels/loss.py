"""The output projection, the cross-entropy and both their gradients, a chunk of tokens at a time.

The full logits never exist. A chunk of them is turned into its gradient where it lies, and the
tensor ranks exchange two numbers a token.
"""

from typing import Any

import torch
from torch import Tensor

from megatron_lite.kernels import compiler
from megatron_lite.kernels.compiler import exp_, gpu_kernel, kernel
from megatron_lite.kernels.linear import own_rows
from megatron_lite.kernels.matmul import add_product, add_rows, cache_sized, widened
from megatron_lite.parallel.comm import Group
from megatron_lite.parallel.tensor import TensorRegion, finished
from megatron_lite.state.parameters import Parameter
from megatron_lite.torch_internals import assert_on_device

EAGER_ROWS = 512  # of logits that a GPU widens at a time, where no kernel is compiled


def chunk_tokens(device: torch.device, itemsize: int) -> int:
    """Enough that the weight's gradient is not read and written too often."""
    return (2048 if device.type == "cpu" else 16384) // itemsize


def output_loss(
    hidden: Tensor,  # [s / slices, b, h]
    weight: Parameter,  # [vocabulary / ranks, h]
    labels: Tensor,  # [s, b]
    token_weights: Tensor,  # [s, b]
    region: TensorRegion,
) -> Tensor:
    """The weighted sum of the tokens' losses.

    In training this adds the weight's gradient at once, so any scale belongs in `token_weights`.
    """
    return _OutputLoss.apply(hidden, weight, labels, token_weights, region, torch.is_grad_enabled())


class _OutputLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Parameter,
        labels: Tensor,
        token_weights: Tensor,
        region: TensorRegion,
        training: bool,
    ) -> Tensor:
        whole = finished(region.enter(hidden))
        x, table, box = widened(whole).flatten(0, -2), widened(weight), weight.spec.boxes[0]
        labels, token_weights = labels.flatten() - box.start[0], token_weights.flatten()
        grad_x = torch.empty_like(x, dtype=hidden.dtype)
        size = min(len(x), chunk_tokens(x.device, x.itemsize))
        buffer, losses = x.new_empty(size, len(table)), []
        for start in range(0, len(x), size):
            part = slice(start, start + size)
            logits = torch.mm(x[part], table.T, out=buffer[: len(x[part])])
            # Padding takes no probability. Minus infinity would make NaNs of a shard of padding.
            logits[:, box.shape[0] :] = torch.finfo(logits.dtype).min
            chunk = (_ChunkOnCpu if x.is_cpu else _ChunkOnGpu)(logits, labels[part], region.group)
            losses.append(chunk.losses)
            if training:
                chunk.backward(token_weights[part], x[part], table, grad_x[part], weight.main_grad)
        if training:
            ctx.save_for_backward(finished(region.leave(grad_x.view(whole.shape))))
        return (torch.cat(losses) * token_weights).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        assert_on_device(grad == 1, "this loss cannot be scaled; scale its token_weights")
        return ctx.saved_tensors[0], None, None, None, None, None


def _over_ranks(local: Tensor, group: Group) -> tuple[Tensor, Tensor]:
    """[2, tokens] of this rank's log-sum-exp and label's logit -> the whole log-sum-exp, loss"""
    log_sum, label_logit = local
    if group.handle is not None:
        every = local.new_empty(group.size, *local.shape)
        group.all_gather(every, local.unsqueeze(0)).wait()
        log_sum, label_logit = every[:, 0].logsumexp(0), every[:, 1].sum(0)
    return log_sum, log_sum - label_logit


class _ChunkOnCpu:
    """Each logit is touched once, while it is in the cache: it becomes exp(logit - its row's top).

    The softmax's division, the token's weight and the label's own term are applied to the small
    matrices on either side.
    """

    def __init__(self, logits: Tensor, labels: Tensor, group: Group) -> None:
        self.logits, (self.rows, self.elsewhere) = logits, own_rows(labels, logits.shape[1])
        self.labels = torch.arange(len(labels)), self.rows
        label_logit = logits[self.labels].float().masked_fill(self.elsewhere, 0)
        self.top, total = torch.cat([_exponentiate(logits[n]) for n in cache_sized(logits)], 1)
        local = torch.stack([self.top + total.log(), label_logit])
        self.log_sum, self.losses = _over_ranks(local, group)

    def backward(
        self, weights: Tensor, x: Tensor, table: Tensor, grad_x: Tensor, grad_table: Tensor | None
    ) -> None:
        # d loss / d logit is the probability, less 1 at the label. That difference is taken in
        # fp32 and apart, since it nearly cancels for a token that is well predicted.
        self.logits[self.labels] *= self.elsewhere  # `scatter_` would widen the whole chunk
        scale = (weights * (self.top - self.log_sum).exp()).unsqueeze(1)
        at_label = (weights * ~self.elsewhere * torch.expm1(-self.losses)).unsqueeze(1)
        grad_x.copy_((self.logits @ table).float() * scale + table[self.rows] * at_label)
        if grad_table is not None:
            add_product(grad_table, self.logits.T, (x * scale).to(x.dtype))
            add_rows(grad_table, self.rows, x * at_label)


@kernel
def _exponentiate(logits: Tensor) -> Tensor:
    """In place. Returns [2, tokens]: each row's top logit, and the sum of its exponentials."""
    top = logits.amax(1).float()
    exponentials = exp_(logits - top.unsqueeze(1))
    logits.copy_(exponentials)
    return torch.stack([top, exponentials.sum(1)])


class _ChunkOnGpu:
    """One kernel reads the logits, and a second writes their gradient over them."""

    def __init__(self, logits: Tensor, labels: Tensor, group: Group) -> None:
        self.logits, self.labels = logits, labels
        self.rows = len(logits) if compiler.is_enabled() else EAGER_ROWS
        local = [_log_sum_and_label_logit(*part) for part in self._parts()]
        self.log_sum, self.losses = _over_ranks(torch.cat(local, 1), group)

    def backward(
        self, weights: Tensor, x: Tensor, table: Tensor, grad_x: Tensor, grad_table: Tensor | None
    ) -> None:
        for part in self._parts(self.log_sum, weights):
            _overwrite_with_gradient(*part)
        torch.mm(self.logits, table, out=grad_x)
        if grad_table is not None:
            add_product(grad_table, self.logits.T, x)

    def _parts(self, *more: Tensor) -> Any:
        return zip(*(x.split(self.rows) for x in (self.logits, self.labels, *more)), strict=True)


@gpu_kernel
def _log_sum_and_label_logit(logits: Tensor, labels: Tensor) -> Tensor:
    rows, elsewhere = own_rows(labels, logits.shape[1])
    label_logit = logits.gather(1, rows.unsqueeze(1)).squeeze(1).float().masked_fill(elsewhere, 0)
    # The compiler knows this form, and finds the top and the sum in one pass.
    wide = logits.float()
    top = wide.amax(1, keepdim=True)
    log_sum = top + (wide - top).exp().sum(1, keepdim=True).log()
    return torch.stack([log_sum.squeeze(1), label_logit])


@gpu_kernel
def _overwrite_with_gradient(
    logits: Tensor, labels: Tensor, log_sum: Tensor, weights: Tensor
) -> None:
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels.unsqueeze(1)
    probabilities = (logits - log_sum.unsqueeze(1)).exp_()
    logits.copy_(probabilities.add_(is_label, alpha=-1).mul_(weights.unsqueeze(1)))
