"""The output projection, the cross-entropy and both their gradients, a chunk of tokens at a time.

The full logits never exist. A chunk of them is turned into its gradient where it lies, and the
tensor ranks exchange two numbers a token.
"""

from typing import Any

import torch
from torch import Tensor

from megatron_lite.kernels import compiler, native
from megatron_lite.kernels.compiler import exp_, gpu_kernel, kernel
from megatron_lite.kernels.matmul import add_matmul, add_rows, cache_sized, matmul, upcast
from megatron_lite.limits import allocating
from megatron_lite.parallel.collectives import Group
from megatron_lite.parallel.parameters import Parameter
from megatron_lite.parallel.tensor.linear import own_rows
from megatron_lite.parallel.tensor.region import TensorRegion, finished
from megatron_lite.torch_internals import assert_on_device

EAGER_ROWS = 512  # of logits that a GPU widens at a time, where no kernel is compiled


def chunk_tokens(device: torch.device, itemsize: int) -> int:
    """Enough that the weight's gradient is not read and written too often."""
    return 1024 if device.type == "cpu" else 16384 // itemsize


@allocating("the logits")
def output_loss(
    hidden: Tensor,  # [s / slices, b, h]
    weight: Parameter,  # [vocabulary / ranks, h]
    labels: Tensor,  # [s, b]
    token_weights: Tensor,  # [s, b]
    region: TensorRegion,
    cap: float = 0.0,
    z_coeff: float = 0.0,
) -> tuple[Tensor, Tensor | None]:
    """The weighted sum of the tokens' losses, and with `z_coeff` that of their z-losses.

    In training this adds the weight's gradient at once, so any scale belongs in `token_weights`.
    The z-loss is in the gradient of the first sum, and not in its value.
    """
    training = torch.is_grad_enabled()
    return _OutputLoss.apply(hidden, weight, labels, token_weights, region, cap, z_coeff, training)


def capped(logits: Tensor, cap: Any) -> tuple[Tensor, Tensor]:
    """cap * tanh(logits / cap) in fp32, and its slope. Padding stays as it is."""
    tanh = (logits.float() / cap).tanh()
    return (cap * tanh).where(logits != torch.finfo(logits.dtype).min, logits), 1 - tanh * tanh


class _OutputLoss(torch.autograd.Function):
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
        training: bool,
    ) -> tuple[Tensor, Tensor | None]:
        whole = finished(region.enter(hidden))
        x, table, box = upcast(whole).flatten(0, -2), upcast(weight), weight.spec.boxes[0]
        labels, token_weights = labels.flatten() - box.start[0], token_weights.flatten()
        grad_x = torch.empty_like(x, dtype=hidden.dtype)
        size = min(len(x), chunk_tokens(x.device, x.itemsize))
        buffer, losses, log_sums = x.new_empty(size, len(table)), [], []
        for start in range(0, len(x), size):
            part = slice(start, start + size)
            logits = matmul(x[part], table.T, spare=buffer[: len(x[part])])
            # Padding takes no probability. Minus infinity would make NaNs of a shard of padding.
            logits[:, box.shape[0] :] = torch.finfo(logits.dtype).min
            kind = _ChunkOnCpu if x.is_cpu else _ChunkOnGpu
            chunk = kind(logits, labels[part], region.group, cap, z_coeff)
            losses.append(chunk.losses)
            log_sums.append(chunk.log_sum)
            if training:
                chunk.backward(token_weights[part], x[part], table, grad_x[part], weight.main_grad)
        if training:
            ctx.save_for_backward(finished(region.leave(grad_x.view(whole.shape))))
        z_loss = (torch.cat(log_sums).square() * token_weights).sum() if z_coeff else None
        ctx.set_materialize_grads(False)
        return (torch.cat(losses) * token_weights).sum(), z_loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
        assert_on_device(grad == 1, "this loss cannot be scaled; scale its token_weights")
        return ctx.saved_tensors[0], *[None] * 7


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

    def __init__(
        self, logits: Tensor, labels: Tensor, group: Group, cap: float, z_coeff: float
    ) -> None:
        self.logits, (self.rows, self.elsewhere) = logits, own_rows(labels, logits.shape[1])
        self.labels, self.z_coeff = (torch.arange(len(labels)), self.rows), z_coeff
        caps, label_logit = [torch.tensor(cap)] if cap else [], logits[self.labels]
        self.label_slope: Any = 1
        if cap:
            label_logit, self.label_slope = capped(label_logit, cap)
        if not cap and native.takes(logits):
            self.top, total = native.exponentiate(logits)
        else:
            parts = [_exponentiate(logits[n], *caps) for n in cache_sized(logits)]
            self.top, total = torch.cat(parts, 1)
        local = [self.top + total.log(), label_logit.float().masked_fill(self.elsewhere, 0)]
        self.log_sum, self.losses = _over_ranks(torch.stack(local), group)

    def backward(
        self, weights: Tensor, x: Tensor, table: Tensor, grad_x: Tensor, grad_table: Tensor | None
    ) -> None:
        # d loss / d logit is the probability, less 1 at the label. That difference is taken in
        # fp32 and apart, since it nearly cancels for a token that is well predicted.
        self.logits[self.labels] *= self.elsewhere  # `scatter_` would widen the whole chunk
        scale, at_label = weights * (self.top - self.log_sum).exp(), torch.expm1(-self.losses)
        if self.z_coeff:  # its gradient is a multiple of the probability
            more = 2 * self.z_coeff * self.log_sum
            scale, at_label = scale * (1 + more), at_label + more * (at_label + 1)
        at_label = (weights * ~self.elsewhere * at_label * self.label_slope).unsqueeze(1)
        scale = scale.unsqueeze(1)
        grad_x.copy_(matmul(self.logits, table).float() * scale + table[self.rows] * at_label)
        if grad_table is not None:
            add_matmul(grad_table, self.logits.T, (x * scale).to(x.dtype))
            add_rows(grad_table, self.rows, x * at_label)


@kernel
def _exponentiate(logits: Tensor, *cap: Tensor) -> Tensor:
    """In place. Returns [2, tokens]: each row's top logit, and the sum of its exponentials."""
    values, slope = capped(logits, *cap) if cap else (logits, None)
    top = capped(logits.amax(1), *cap)[0] if cap else logits.amax(1).float()
    exponentials = exp_(values - top.unsqueeze(1))
    logits.copy_(exponentials if slope is None else exponentials * slope)
    return torch.stack([top, exponentials.sum(1)])


class _ChunkOnGpu:
    """One kernel reads the logits, and a second writes their gradient over them."""

    def __init__(
        self, logits: Tensor, labels: Tensor, group: Group, cap: float, z_coeff: float
    ) -> None:
        self.logits, self.labels, self.cap, self.z_coeff = logits, labels, cap, z_coeff
        self.rows = len(logits) if compiler.is_enabled() else EAGER_ROWS
        local = [_log_sum_and_label_logit(*part, cap) for part in self._parts()]
        self.log_sum, self.losses = _over_ranks(torch.cat(local, 1), group)

    def backward(
        self, weights: Tensor, x: Tensor, table: Tensor, grad_x: Tensor, grad_table: Tensor | None
    ) -> None:
        for part in self._parts(self.log_sum, weights):
            _overwrite_with_gradient(*part, self.cap, self.z_coeff)
        torch.mm(self.logits, table, out=grad_x)
        if grad_table is not None:
            add_matmul(grad_table, self.logits.T, x)

    def _parts(self, *more: Tensor) -> Any:
        return zip(*(x.split(self.rows) for x in (self.logits, self.labels, *more)), strict=True)


@gpu_kernel
def _log_sum_and_label_logit(logits: Tensor, labels: Tensor, cap: float) -> Tensor:
    rows, elsewhere = own_rows(labels, logits.shape[1])
    label_logit, wide = (
        capped(x, cap)[0] if cap else x.float() for x in (logits.gather(1, rows[:, None]), logits)
    )
    label_logit = label_logit.squeeze(1).masked_fill(elsewhere, 0)
    # The compiler knows this form, and finds the top and the sum in one pass.
    top = wide.amax(1, keepdim=True)
    log_sum = top + (wide - top).exp().sum(1, keepdim=True).log()
    return torch.stack([log_sum.squeeze(1), label_logit])


@gpu_kernel
def _overwrite_with_gradient(
    logits: Tensor, labels: Tensor, log_sum: Tensor, weights: Tensor, cap: float, z_coeff: float
) -> None:
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels.unsqueeze(1)
    values, slope = capped(logits, cap) if cap else (logits, None)
    gradient = (values - log_sum.unsqueeze(1)).exp_()
    if z_coeff:
        gradient.mul_(1 + 2 * z_coeff * log_sum.unsqueeze(1))
    gradient.add_(is_label, alpha=-1).mul_(weights.unsqueeze(1))
    logits.copy_(gradient if slope is None else gradient.mul_(slope))
