"""The cross-entropy's arithmetic on one chunk of logits, which it overwrites to save memory.

A chunk holds the logits of some tokens, for one shard of the vocabulary. Its `forward` reduces them
to two statistics a token. The caller combines those of all shards into `TokenLosses`, from which
`backward` computes the gradients of the output projection's input and weight.

Two options change the loss:

- Soft-capping replaces the logits by cap * tanh(logits / cap), as in Gemma 2
  (https://arxiv.org/abs/2408.00118).
- The z-loss adds z_coeff * log_sum_exp ** 2, as in PaLM (https://arxiv.org/abs/2204.02311).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from megatron_lite.kernels import compiler, native
from megatron_lite.kernels.compiler import exp_, gpu_kernel, kernel
from megatron_lite.kernels.embedding import add_rows, local_rows
from megatron_lite.kernels.matmul import add_matmul, cache_sized_rows, matmul

CPU_CHUNK_TOKENS = 1024
GPU_CHUNK_COLUMN_BYTES = 16384  # a chunk's tokens times the size of one logit
EAGER_ROWS = 512  # of logits that a GPU upcasts to fp32 at a time, where no kernel is compiled
CPU_EAGER_LOGITS = 2**18  # so few that their copies stay in a CPU's cache


class TokenLosses(NamedTuple):
    """Each token's results over the full vocabulary, in fp32."""

    log_sum_exp: Tensor  # [tokens]: the logarithm of the softmax's denominator
    cross_entropy: Tensor  # [tokens]


def chunk_tokens(device: torch.device, itemsize: int) -> int:
    """The tokens in a chunk of logits: enough that the weight's gradient is seldom rewritten."""
    if device.type == "cpu":
        return CPU_CHUNK_TOKENS
    return GPU_CHUNK_COLUMN_BYTES // itemsize


def capped(logits: Tensor, cap: Tensor | float) -> tuple[Tensor, Tensor]:
    """Soft-cap logits. Returns cap * tanh(logits / cap) in fp32, and its derivative.

    The logits of the vocabulary's padding keep their value, the lowest of their type.
    """
    tanh = (logits.float() / cap).tanh()
    values = (cap * tanh).where(logits != torch.finfo(logits.dtype).min, logits)
    return values, 1 - tanh * tanh


def eager_rows(logits: Tensor, shards: int = 1) -> list[slice]:
    """Cut a chunk's tokens into parts, of which eager code may hold several copies in fp32.

    Each part will be joined from so many `shards` of the vocabulary.
    """
    rows = CPU_EAGER_LOGITS // logits.shape[1] if logits.is_cpu else EAGER_ROWS
    step = max(1, rows // shards)
    return [slice(start, start + step) for start in range(0, len(logits), step)]


def logits_chunk(
    logits: Tensor, labels: Tensor, cap: float, z_coeff: float
) -> "CpuChunk | GpuChunk":
    """Make the chunk for the device of logits [tokens, shard]. Labels count from the shard."""
    if logits.is_cpu:
        return CpuChunk(logits, labels, cap, z_coeff)
    return GpuChunk(logits, labels, cap, z_coeff)


def backward_of_projection(
    grad_logits: Tensor, x: Tensor, table: Tensor, grad_x: Tensor, grad_table: Tensor | None
) -> None:
    """For logits = x @ table.T, write `grad_x`, and add to `grad_table` unless it is None."""
    if grad_x.dtype == table.dtype:
        torch.mm(grad_logits, table, out=grad_x)
    else:  # a CPU has upcast the operands
        grad_x.copy_(matmul(grad_logits, table))
    if grad_table is not None:
        add_matmul(grad_table, grad_logits.T, x)


class GpuChunk:
    """A chunk of logits on a GPU: one kernel reads them, and a second writes their gradient."""

    def __init__(self, logits: Tensor, labels: Tensor, cap: float, z_coeff: float) -> None:
        self.logits = logits
        self.labels = labels
        self.cap = cap
        self.z_coeff = z_coeff
        # Eager kernels make fp32 copies of what they are given, so they get a few rows at a time.
        self.rows_per_call = len(logits) if compiler.is_enabled() else EAGER_ROWS

    def forward(self) -> Tensor:
        """Return [2, tokens]: the log-sum-exp, and the label's logit or 0 if it is elsewhere."""
        statistics = [
            _log_sum_exp_and_label_logit(logits, labels, self.cap)
            for logits, labels in self._split(self.logits, self.labels)
        ]
        return torch.cat(statistics, 1)

    def backward(
        self,
        losses: TokenLosses,
        token_weights: Tensor,
        x: Tensor,
        table: Tensor,
        grad_x: Tensor,
        grad_table: Tensor | None,
    ) -> None:
        """For logits = x @ table.T, write `grad_x`, and add to `grad_table` unless it is None."""
        parts = self._split(self.logits, self.labels, losses.log_sum_exp, token_weights)
        for logits, labels, log_sum_exp, weights in parts:
            _overwrite_with_gradient(logits, labels, log_sum_exp, weights, self.cap, self.z_coeff)
        backward_of_projection(self.logits, x, table, grad_x, grad_table)

    def _split(self, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
        """Cut tensors that have a row for each token into the arguments of successive calls."""
        return list(zip(*(x.split(self.rows_per_call) for x in tensors), strict=True))


def statistics_of(logits: Tensor, labels: Tensor, cap: float) -> Tensor:
    """What a chunk's `forward` returns, on any device, with the logits left as they are."""
    if not logits.is_cpu:
        return GpuChunk(logits, labels, cap, 0.0).forward()
    parts = [
        _log_sum_exp_and_label_logit(logits[rows], labels[rows], cap) for rows in eager_rows(logits)
    ]
    return torch.cat(parts, 1)


@gpu_kernel
def _log_sum_exp_and_label_logit(logits: Tensor, labels: Tensor, cap: float) -> Tensor:
    """Reduce logits [tokens, shard] to the two statistics of `GpuChunk.forward`."""
    columns, is_remote = local_rows(labels, logits.shape[1])
    label_logit = capped_in_fp32(logits.gather(1, columns[:, None]), cap)
    values = capped_in_fp32(logits, cap)
    label_logit = label_logit.squeeze(1).masked_fill(is_remote, 0)
    # The compiler knows this form as an online softmax, and finds the max and the sum in one pass.
    row_max = values.amax(1, keepdim=True)
    log_sum_exp = row_max + (values - row_max).exp().sum(1, keepdim=True).log()
    return torch.stack([log_sum_exp.squeeze(1), label_logit])


def capped_in_fp32(logits: Tensor, cap: float) -> Tensor:
    """Upcast logits, and soft-cap them unless `cap` is 0."""
    if not cap:
        return logits.float()
    values, _ = capped(logits, cap)
    return values


@gpu_kernel
def _overwrite_with_gradient(
    logits: Tensor, labels: Tensor, log_sum_exp: Tensor, weights: Tensor, cap: float, z_coeff: float
) -> None:
    """Replace logits by their gradient: the token's weight times (softmax - one-hot label)."""
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels.unsqueeze(1)
    values = logits
    if cap:
        values, cap_derivative = capped(logits, cap)
    gradient = (values - log_sum_exp.unsqueeze(1)).exp_()
    if z_coeff:  # the z-loss's gradient is a multiple of the softmax
        gradient.mul_(1 + 2 * z_coeff * log_sum_exp.unsqueeze(1))
    gradient.add_(is_label, alpha=-1).mul_(weights.unsqueeze(1))
    if cap:
        gradient.mul_(cap_derivative)
    logits.copy_(gradient)


class CpuChunk:
    """A chunk of logits on a CPU, where each logit is rewritten only once, while it is in cache.

    `forward` turns each logit into exp(logit - its row's max). `backward` multiplies that matrix as
    it is, and applies the softmax's denominator, the token's weight and the label's own term to the
    small matrices on either side.
    """

    def __init__(self, logits: Tensor, labels: Tensor, cap: float, z_coeff: float) -> None:
        self.logits = logits
        self.cap = cap
        self.z_coeff = z_coeff
        self.label_rows, self.is_remote = local_rows(labels, logits.shape[1])  # in the table
        self.label_index = (torch.arange(len(labels)), self.label_rows)  # in the logits
        self.label_cap_derivative: Tensor | int = 1

    def forward(self) -> Tensor:
        """Return [2, tokens]: the log-sum-exp, and the label's logit or 0 if it is elsewhere."""
        label_logit = self.logits[self.label_index]
        if self.cap:
            label_logit, self.label_cap_derivative = capped(label_logit, self.cap)
        self.row_max, row_sum = self._exponentiate_logits()
        log_sum_exp = self.row_max + row_sum.log()
        return torch.stack([log_sum_exp, label_logit.float().masked_fill(self.is_remote, 0)])

    def _exponentiate_logits(self) -> Tensor:
        """Apply `_exponentiate`, or its C++ twin, to all the logits."""
        if not self.cap and native.takes(self.logits):
            return native.exponentiate(self.logits)
        optional_cap = [torch.tensor(self.cap)] if self.cap else []
        parts = [
            _exponentiate(self.logits[rows], *optional_cap)
            for rows in cache_sized_rows(self.logits)
        ]
        return torch.cat(parts, 1)

    def backward(
        self,
        losses: TokenLosses,
        token_weights: Tensor,
        x: Tensor,
        table: Tensor,
        grad_x: Tensor,
        grad_table: Tensor | None,
    ) -> None:
        """For logits = x @ table.T, write `grad_x`, and add to `grad_table` unless it is None."""
        # A logit's gradient is its probability, less 1 at the label. That difference nearly cancels
        # for a token that is well predicted, so the label's term is taken out and computed in fp32.
        exponentials = self.logits
        exponentials[self.label_index] *= self.is_remote  # `scatter_` would upcast the whole chunk
        row_scale = token_weights * (self.row_max - losses.log_sum_exp).exp()
        grad_label = torch.expm1(-losses.cross_entropy)  # the label's probability, less 1
        if self.z_coeff:  # the z-loss's gradient is a multiple of the softmax
            z_factor = 2 * self.z_coeff * losses.log_sum_exp
            row_scale = row_scale * (1 + z_factor)
            grad_label = grad_label + z_factor * (grad_label + 1)
        grad_label = token_weights * ~self.is_remote * grad_label * self.label_cap_derivative
        grad_label = grad_label.unsqueeze(1)
        row_scale = row_scale.unsqueeze(1)

        grad_x.copy_(
            matmul(exponentials, table).float() * row_scale + table[self.label_rows] * grad_label
        )
        if grad_table is not None:
            add_matmul(grad_table, exponentials.T, (x * row_scale).to(x.dtype))
            add_rows(grad_table, self.label_rows, x * grad_label)


@kernel
def _exponentiate(logits: Tensor, *optional_cap: Tensor) -> Tensor:
    """Replace each logit by exp(logit - its row's max). Returns [2, tokens]: the max and the sum.

    With a cap, the logits are soft-capped first, and what is stored includes the cap's derivative.
    The cap is a tensor or absent, since a `kernel` takes nothing but tensors.
    """
    if optional_cap:
        values, cap_derivative = capped(logits, *optional_cap)
        row_max, _ = capped(logits.amax(1), *optional_cap)
        exponentials = exp_(values - row_max.unsqueeze(1))
        logits.copy_(exponentials * cap_derivative)
    else:
        row_max = logits.amax(1).float()
        exponentials = exp_(logits - row_max.unsqueeze(1))
        logits.copy_(exponentials)
    return torch.stack([row_max, exponentials.sum(1)])
