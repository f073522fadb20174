"""Losses that training minimises in place of the cross-entropy: distillation's, and a recipe's.

Each is a `Criterion` of `cross_entropy.py`, and so sees this rank's shard of one chunk of logits at
a time. A teacher's logits are made for the same chunk and shard.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_lite.kernels import compiler
from megatron_lite.kernels.cross_entropy import capped_in_fp32, eager_rows
from megatron_lite.kernels.distillation import (
    Mixture,
    combine_statistics,
    divergence_statistics,
    overwrite_with_mixed_gradient,
)
from megatron_lite.kernels.matmul import upcast
from megatron_lite.parallel.collectives import Group
from megatron_lite.parallel.tensor.cross_entropy import ShardChunk, gathered, shard_logits


class TeacherLogits:
    """A teacher's last activations and its output layer, which give its logits by chunks.

    `hidden` is [tokens, h], for the student's tokens. `table` has the same rows of the vocabulary
    as the student's shard, and the teacher knows the first `columns` of them.
    """

    def __init__(self, hidden: Tensor, table: Tensor, columns: int, cap: float) -> None:
        self.cap = cap
        self._hidden = upcast(hidden)
        self._table = upcast(table)
        self._columns = columns

    def of(self, tokens: slice) -> Tensor:
        """The logits [tokens, shard] of some tokens, before any soft cap."""
        return shard_logits(self._hidden[tokens], self._table, self._columns)


class DistillationCriterion:
    """The cross-entropy, mixed with the KL divergence from a teacher.

    The tensor ranks exchange three numbers for each token.
    """

    def __init__(self, teacher: TeacherLogits, mixture: Mixture, group: Group) -> None:
        self._terms: list[Tensor] = []
        self._teacher = teacher
        self._mixture = mixture
        self._group = group

    @property
    def total(self) -> Tensor:
        """The weighted sum of the tokens' KL divergences."""
        return torch.stack(self._terms).sum()

    def overwrite_with_gradient(self, chunk: ShardChunk) -> None:
        logits = chunk.logits
        teacher_logits = self._teacher.of(chunk.tokens)
        is_compiled = compiler.is_enabled() and not logits.is_cpu
        parts = [slice(None)] if is_compiled else eager_rows(logits)

        statistics = [
            divergence_statistics(logits[rows], teacher_logits[rows], self._mixture)
            for rows in parts
        ]
        by_shard = gathered(torch.cat(statistics, 1), self._group)
        divergence, softened_log_sum_exps = combine_statistics(by_shard)
        self._terms.append((divergence * chunk.token_weights).sum())

        for rows in parts:
            overwrite_with_mixed_gradient(
                logits[rows],
                teacher_logits[rows],
                chunk.labels[rows],
                chunk.log_sum_exp[rows],
                softened_log_sum_exps[rows],
                chunk.token_weights[rows],
                self._mixture,
            )


@dataclass(frozen=True)
class Predictions:
    """What a recipe's objective is given: some tokens' logits over the full vocabulary, in fp32."""

    logits: Tensor  # [tokens, vocabulary], after any soft cap
    labels: Tensor  # [tokens]: the ids that follow
    teacher_logits: Tensor | None = None  # like `logits`, if the run has a teacher


TokenObjective = Callable[[Predictions], Tensor]  # gives each token's loss


class RecipeCriterion:
    """A recipe's objective, which autograd differentiates a few tokens at a time.

    The tensor ranks all-gather those tokens' logits, so the recipe knows nothing of the layout.
    """

    def __init__(
        self,
        objective: TokenObjective,
        teacher: TeacherLogits | None,
        group: Group,
        *,
        vocab_size: int,
        cap: float,
        z_coeff: float,
    ) -> None:
        self._terms: list[Tensor] = []
        self._objective = objective
        self._teacher = teacher
        self._group = group
        self._vocab_size = vocab_size
        self._cap = cap
        self._z_coeff = z_coeff

    @property
    def total(self) -> Tensor:
        """The weighted sum of the tokens' losses."""
        return torch.stack(self._terms).sum()

    def overwrite_with_gradient(self, chunk: ShardChunk) -> None:
        teacher_shard = self._teacher.of(chunk.tokens) if self._teacher else None
        width = chunk.logits.shape[1]
        first_column = self._group.index * width
        for rows in eager_rows(chunk.logits, self._group.size):
            teacher_logits = None
            if self._teacher and teacher_shard is not None:
                teacher_logits = self._visible(self._joined(teacher_shard[rows]), self._teacher.cap)
            gradient = self._gradient(
                self._joined(chunk.logits[rows]),
                chunk.labels[rows].long() + first_column,
                teacher_logits,
                chunk.token_weights[rows],
            )
            chunk.logits[rows] = gradient[:, first_column : first_column + width]

    @torch.enable_grad()
    def _gradient(
        self, joined: Tensor, labels: Tensor, teacher_logits: Tensor | None, weights: Tensor
    ) -> Tensor:
        """Add some tokens' weighted losses to `total`, and return the gradient of their logits."""
        joined.requires_grad_()
        logits = self._visible(joined, self._cap)
        losses = self._objective(Predictions(logits, labels, teacher_logits))
        loss = (losses * weights).sum()
        self._terms.append(loss.detach())
        if self._z_coeff:
            loss = loss + self._z_coeff * (logits.logsumexp(1).square() * weights).sum()
        (gradient,) = torch.autograd.grad(loss, joined)
        return gradient

    def _joined(self, shard: Tensor) -> Tensor:
        """All-gather logits [tokens, shard] into [tokens, the padded vocabulary]."""
        return torch.cat(gathered(shard, self._group).unbind(), 1)

    def _visible(self, joined: Tensor, cap: float) -> Tensor:
        """Logits as the recipe sees them: without the padding, soft-capped, and in fp32."""
        return capped_in_fp32(joined[:, : self._vocab_size], cap)
