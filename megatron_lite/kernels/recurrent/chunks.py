"""The arithmetic of a few consecutive chunks of a recurrence, forward and backward.

Within a chunk of C tokens, the recurrence is attention with decay and no softmax. Only the state S
passes from one chunk to the next (Dao and Gu, https://arxiv.org/abs/2405.21060, section 6). With
the factors of `decay.py`, and * for the elementwise product:

    Y  = from_start * (Q S) + (between * Q K^T) V      the queries read
    S' = across * S + (to_end * K)^T V                 the keys write

The delta rule is the same, but writes the errors E in place of V, at the keys beta * K. A token's
error is its value less what its key reads from the state and from the errors before it:

    E = V - from_start * (K S) - (between * L) E       L = K (beta * K)^T, below the diagonal

One inverse for each chunk solves this triangular system before the state is known. That is the UT
transform of Yang et al. (https://arxiv.org/abs/2406.06484; https://arxiv.org/abs/2412.06464):

    E = U - W S       U = T V       W = T (from_start * K)       T = (I + between * L)^-1

Tensors are [N, C, d]. N counts the first chunk of every head of every sample, then the second, and
so on. All chunks are computed at once, except for the few steps that pass the state on.

Everything is fp32. Where keys are alike, the terms of E nearly cancel, and in bf16 it would be off
by several percent.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_lite.kernels.recurrent.decay import Decay, Segments
from megatron_lite.kernels.recurrent.inputs import Inputs


@dataclass
class _Gradients:
    """The gradients that the reads and the writes both add to."""

    keys: Tensor  # of the keys at which the tokens write
    log_factors: Decay  # of the logarithms of the decay's factors


class LinearAttentionChunks:
    """Consecutive chunks of gated linear attention. Call `scan` before anything else."""

    def __init__(self, inputs: Inputs, heads: int, segments: Segments) -> None:
        """Prepare what needs no state. `heads` counts those of all samples."""
        self.segments = segments
        self.q = inputs.q
        self.keys = inputs.k
        self.values = inputs.v
        self.decay = segments.decay(inputs.log_decay)
        self.scores = self.q @ self.keys.mT
        self.keys_at_end = self.decay.to_end * self.keys
        self.chunks = [slice(first, first + heads) for first in range(0, len(self.q), heads)]
        # The state that enters each chunk: [N, dk, dv].
        self.states = self.q.new_empty(len(self.q), self.q.shape[2], self.values.shape[2])

    def scan(self, state: Tensor) -> Tensor:
        """Pass a state [heads, dk, dv] through the chunks, and return the one that leaves them."""
        across = self.decay.across
        keys = self.keys_at_end.mT
        for chunk in self.chunks:
            self.states[chunk] = state
            values = self._values_to_write(chunk, state)
            state = (across[chunk] * state).baddbmm_(keys[chunk], values)
        return state

    def output(self) -> Tensor:
        """Compute Y."""
        y = (self.q @ self.states).mul_(self.decay.from_start)
        return y.baddbmm_(self.decay.between * self.scores, self.values)

    def backward(self, grad_y: Tensor, grad_state: Tensor) -> tuple[Inputs, Tensor]:
        """Turn the gradients of Y and the last state into those of the inputs and the first."""
        # Both start with what the queries' reads give them.
        grad_values = (self.decay.between * self.scores).mT @ grad_y
        grad_states = (self.decay.from_start * self.q).mT @ grad_y
        grad_leaving = self._scan_backward(grad_values, grad_states, grad_state)

        grads = self._write_backward(grad_leaving)
        grad_q = self._read_backward(self.q, self.scores, self.decay.between, grad_y, grads)
        grad_k, grad_v, grad_beta = self._inputs_backward(grad_values, grads)
        grad_log_decay = self.segments.decay_backward(grads.log_factors)
        grad_first_state = grad_states[self.chunks[0]].clone()
        return Inputs(grad_q, grad_k, grad_v, grad_log_decay, grad_beta), grad_first_state

    def _scan_backward(self, grad_values: Tensor, grad_states: Tensor, grad: Tensor) -> Tensor:
        """Pass the last state's gradient back through the chunks, adding to the other two.

        Returns the gradient of the state that leaves each chunk.
        """
        across = self.decay.across
        grad_leaving = torch.empty_like(grad_states)
        for chunk in reversed(self.chunks):
            grad_leaving[chunk] = grad
            grad_written = grad_values[chunk].baddbmm_(self.keys_at_end[chunk], grad)
            grad = grad_states[chunk].addcmul_(across[chunk], grad)
            self._values_to_write_backward(chunk, grad_written, grad)
        return grad_leaving

    def _write_backward(self, grad_leaving: Tensor) -> _Gradients:
        """Start the gradients of the keys and the decay, from those of the states that leave."""
        grad_across = (grad_leaving * self.states).sum((1, 2), keepdim=True)
        grad_keys = (self.values @ grad_leaving.mT).mul_(self.decay.to_end)
        log_factors = Decay(*(torch.zeros_like(factors) for factors in self.decay))
        log_factors.across.copy_(grad_across * self.decay.across)
        log_factors.to_end.copy_(_row_dots(grad_keys, self.keys))
        return _Gradients(grad_keys, log_factors)

    def _read_backward(
        self, queries: Tensor, scores: Tensor, between: Tensor, grad: Tensor, grads: _Gradients
    ) -> Tensor:
        """Return the gradient of some queries, given that of what they read, and add to `grads`."""
        grad_queries = (grad @ self.states.mT).mul_(self.decay.from_start)
        grads.log_factors.from_start.add_(_row_dots(grad_queries, queries))
        grad_scores = (grad @ self.values.mT).mul_(between)
        grads.log_factors.between.addcmul_(grad_scores, scores)
        grads.keys.baddbmm_(grad_scores.mT, queries)
        return grad_queries.baddbmm_(grad_scores, self.keys)

    # The delta rule changes these three steps.

    def _values_to_write(self, chunk: slice, state: Tensor) -> Tensor:
        """Return a chunk's part of `values`, given the state that enters it."""
        return self.values[chunk]

    def _values_to_write_backward(self, chunk: slice, grad: Tensor, grad_state: Tensor) -> None:
        """Given the gradient of a chunk's `values`, add to that of the state that enters it."""

    def _inputs_backward(
        self, grad_values: Tensor, grads: _Gradients
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Turn the gradients of `keys` and `values` into those of K, V and beta."""
        return grads.keys, grad_values, None


class DeltaRuleChunks(LinearAttentionChunks):
    """Consecutive chunks of the gated delta rule. `keys` is beta * K, and `values` is U, then E."""

    def __init__(self, inputs: Inputs, heads: int, segments: Segments) -> None:
        assert inputs.beta is not None
        self.k = inputs.k
        self.beta = inputs.beta
        super().__init__(inputs._replace(k=self.beta * self.k), heads, segments)
        self.key_scores = self.k @ self.keys.mT
        # T is between * (I + L)^-1, since the factors along any path from token j to token i have
        # the same product. So the solver meets no tiny numbers.
        self.t = _unit_lower_inverse(self.key_scores).mul_(self.decay.between)
        self.w = self.t @ (self.decay.from_start * self.k)
        self.values = self.t @ inputs.v

    def _values_to_write(self, chunk: slice, state: Tensor) -> Tensor:
        return self.values[chunk].baddbmm_(self.w[chunk], state, alpha=-1)

    def _values_to_write_backward(self, chunk: slice, grad: Tensor, grad_state: Tensor) -> None:
        grad_state.baddbmm_(self.w[chunk].mT, grad, alpha=-1)

    def _inputs_backward(
        self, grad_values: Tensor, grads: _Gradients
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        grad_v = self.t.mT @ grad_values
        # E is V less what each key reads, as a query would, but before its own token writes.
        before_writing = self.decay.between.tril(-1)
        grad_k = self._read_backward(self.k, self.key_scores, before_writing, -grad_v, grads)
        grad_k.addcmul_(self.beta, grads.keys)
        return grad_k, grad_v, _row_dots(grads.keys, self.k)


def _unit_lower_inverse(matrices: Tensor) -> Tensor:
    """Invert I + L, where L is the part of each matrix below its diagonal."""
    identity = torch.eye(matrices.shape[1], device=matrices.device)
    # LAPACK stores matrices by columns, so those of the transposed system need no transposing.
    # MKL is quicker with the unknown on the left.
    transposed = torch.linalg.solve_triangular(
        matrices.mT, identity, upper=True, left=False, unitriangular=True
    )
    return transposed.mT


def _row_dots(a: Tensor, b: Tensor) -> Tensor:
    """The dot product of each row of `a` with the same row of `b`: [N, C, 1]."""
    return (a * b).sum(2, keepdim=True)
