"""The arithmetic of a few consecutive chunks of a recurrence, forward and backward, in fp32.

Within a chunk of C tokens, the recurrence is attention with decay and no softmax. Only the state S
passes from one chunk to the next (Dao and Gu, https://arxiv.org/abs/2405.21060, section 6). With
the factors of `decay.py`, and * for the elementwise product:

    Y  = from_start * (Q S) + (between * Q K^T) V      the queries read
    S' = across * S + (to_end * K)^T V                 the keys write

The delta rule is the same, but writes the errors E in place of V, at the keys beta * K. A token's
error is its value less what its key reads from the state and from the errors before it:

    E = V - from_start * (K S) - (between * L) E       L = K (beta * K)^T, below the diagonal

This triangular system is solved by one inverse for each chunk, the UT transform of Yang et al.
(https://arxiv.org/abs/2406.06484, and with decay https://arxiv.org/abs/2412.06464).

Tensors are [N, C, d]. N counts the first chunk of every head of every sample, then the second, and
so on. All chunks are computed at once, except for the few steps that pass the state on.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_lite.kernels.recurrent.decay import Decay, Segments
from megatron_lite.kernels.recurrent.inputs import Inputs


@dataclass
class _Gradients:
    """The gradients that the reads and the writes both add to."""

    keys: Tensor  # at which the tokens write
    log_factors: Decay


class LinearAttentionChunks:
    """Consecutive chunks of gated linear attention. Call `scan` before anything else."""

    def __init__(self, inputs: Inputs, heads: int, segments: Segments) -> None:
        """Prepare what needs no state. `heads` counts those of all samples."""
        self.heads = heads
        self.segments = segments
        self.q = inputs.q
        self.keys = inputs.k
        self.values = inputs.v
        self.decay = segments.decay(inputs.log_decay)
        self.scores = self.q @ self.keys.mT
        self.keys_at_end = self.decay.to_end * self.keys
        self.chunks = [slice(first, first + heads) for first in range(0, len(self.q), heads)]
        # The state that enters each chunk, and then the one that leaves the last.
        self.states = self.q.new_empty(len(self.q) + heads, self.q.shape[2], self.values.shape[2])

    def scan(self, state: Tensor) -> Tensor:
        """Pass a state [heads, dk, dv] through the chunks, and return the one that leaves them."""
        self.states[: self.heads] = state
        leaving = self.states[self.heads :]
        across = self.decay.across
        keys = self.keys_at_end.mT
        for chunk in self.chunks:
            values = self._values_to_write(chunk, state)
            state = torch.mul(state, across[chunk], out=leaving[chunk])
            state.baddbmm_(keys[chunk], values)
        return state

    def output(self) -> Tensor:
        """Compute Y."""
        y = (self.q @ self.states[: -self.heads]).mul_(self.decay.from_start)
        return y.baddbmm_(self.decay.between * self.scores, self.values)

    def backward(self, grad_y: Tensor, grad_state: Tensor) -> tuple[Inputs, Tensor]:
        """Turn the gradients of Y and the last state into those of the inputs and the first."""
        grad_v, grad_states = self._scan_backward(grad_y, grad_state)
        grads = self._write_backward(grad_states[self.heads :])
        grad_q = self._read_backward(self.q, self.scores, self.decay.between, grad_y, grads)
        grad_k, grad_beta = self._keys_backward(grad_v, grads)
        grad_log_decay = self.segments.decay_backward(grads.log_factors)
        return Inputs(grad_q, grad_k, grad_v, grad_log_decay, grad_beta), grad_states[: self.heads]

    def _scan_backward(self, grad_y: Tensor, grad_state: Tensor) -> tuple[Tensor, Tensor]:
        """Pass the state's gradient back through the chunks. Returns those of V and `states`."""
        grad_v = (self.decay.between * self.scores).mT @ grad_y
        grad_states = torch.empty_like(self.states)
        grad_states[-self.heads :] = grad_state
        torch.bmm((self.decay.from_start * self.q).mT, grad_y, out=grad_states[: -self.heads])
        across = self.decay.across
        for chunk in reversed(self.chunks):
            grad_values = grad_v[chunk].baddbmm_(self.keys_at_end[chunk], grad_state)
            grad_state = grad_states[chunk].addcmul_(grad_state, across[chunk])
            self._values_backward(chunk, grad_values, grad_state)
        return grad_v, grad_states

    def _write_backward(self, grad_leaving: Tensor) -> _Gradients:
        """Start the gradients of the keys and the decay, from those of the states that leave."""
        grad_keys = (self.values @ grad_leaving.mT).mul_(self.decay.to_end)
        log_factors = Decay(*(torch.zeros_like(factors) for factors in self.decay))
        log_factors.to_end.copy_(_row_dots(grad_keys, self.keys))
        grad_across = (grad_leaving * self.states[: -self.heads]).sum((1, 2), keepdim=True)
        log_factors.across.copy_(grad_across * self.decay.across)
        return _Gradients(grad_keys, log_factors)

    def _read_backward(
        self, queries: Tensor, scores: Tensor, between: Tensor, grad: Tensor, grads: _Gradients
    ) -> Tensor:
        """Return the gradient of some queries, given that of what they read, and add to `grads`."""
        grad_queries = (grad @ self.states[: -self.heads].mT).mul_(self.decay.from_start)
        grads.log_factors.from_start.add_(_row_dots(grad_queries, queries))
        grad_scores = (grad @ self.values.mT).mul_(between)
        grads.log_factors.between.addcmul_(grad_scores, scores)
        grads.keys.baddbmm_(grad_scores.mT, queries)
        return grad_queries.baddbmm_(grad_scores, self.keys)

    # The delta rule changes these three steps.

    def _values_to_write(self, chunk: slice, state: Tensor) -> Tensor:
        """Return a chunk's part of `values`, given the state that enters it."""
        return self.values[chunk]

    def _values_backward(self, chunk: slice, grad_values: Tensor, grad_state: Tensor) -> None:
        """Turn the written values' gradient into V's in place, and add to the entering state's."""

    def _keys_backward(self, grad_v: Tensor, grads: _Gradients) -> tuple[Tensor, Tensor | None]:
        """Complete `grads`, and return the gradients of K and beta."""
        return grads.keys, None


class DeltaRuleChunks(LinearAttentionChunks):
    """Consecutive chunks of the gated delta rule: `keys` is beta * K, and `values` is E."""

    def __init__(self, inputs: Inputs, heads: int, segments: Segments) -> None:
        assert inputs.beta is not None
        written = inputs._replace(k=inputs.beta * inputs.k, v=torch.empty_like(inputs.v))
        super().__init__(written, heads, segments)
        self.k = inputs.k
        self.v = inputs.v
        self.beta = inputs.beta
        self.k_from_start = self.decay.from_start * self.k
        self.key_scores = self.k @ self.keys.mT
        # The inverse of I + between * L is between * (I + L)^-1, since the factors along any path
        # from j to i have the same product. So the solver meets no tiny numbers.
        self.inverse = _unit_lower_inverse(self.key_scores).mul_(self.decay.between)

    def _values_to_write(self, chunk: slice, state: Tensor) -> Tensor:
        unexplained = self.v[chunk].baddbmm(self.k_from_start[chunk], state, alpha=-1)
        return torch.bmm(self.inverse[chunk], unexplained, out=self.values[chunk])

    def _values_backward(self, chunk: slice, grad_values: Tensor, grad_state: Tensor) -> None:
        grad_values.copy_(self.inverse[chunk].mT.bmm(grad_values))
        grad_state.baddbmm_(self.k_from_start[chunk].mT, grad_values, alpha=-1)

    def _keys_backward(self, grad_v: Tensor, grads: _Gradients) -> tuple[Tensor, Tensor | None]:
        # Each key reads as a query does, but before its own token writes. E is V less that read.
        before_writing = self.decay.between.tril(-1)
        grad_k = self._read_backward(self.k, self.key_scores, before_writing, -grad_v, grads)
        return grad_k.addcmul_(self.beta, grads.keys), _row_dots(grads.keys, self.k)


def _unit_lower_inverse(matrices: Tensor) -> Tensor:
    """Invert I + L, where L is the part of each matrix below its diagonal."""
    identity = torch.eye(matrices.shape[1], device=matrices.device)
    # LAPACK holds matrices by columns, so the transposed system needs no transposing copy.
    return torch.linalg.solve_triangular(
        matrices, identity, upper=False, left=False, unitriangular=True
    )


def _row_dots(a: Tensor, b: Tensor) -> Tensor:
    """The dot product of each row of `a` with the same row of `b`: [N, C, 1]."""
    return (a * b).sum(2, keepdim=True)
