"""How much the state decays between any two places of a chunk, and the gradient of that.

Each factor is the exponential of a sum of log-decays, which Dao and Gu call a segment sum
(https://arxiv.org/abs/2405.21060). A difference of two running totals would lose the small terms
that follow a huge one, and in backward would leak its rounding error into earlier documents. So
every sum is taken over its own terms alone, by a matmul with zeros and ones.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from megatron_lite.kernels.compiler import exp_

RESET = -128.0  # a log-decay that empties the state: its exponential is exactly 0 in fp32
# Factors below exp(-40) = 4e-18 count as 0. Their products would be subnormal numbers, on which
# many CPUs are very slow.
NEGLIGIBLE = -40.0


class Decay(NamedTuple):
    """The factors by which the state shrinks within each of N chunks of C tokens."""

    between: Tensor  # [N, C, C]: from token j to token i, and 0 for j > i. The papers' Gamma
    from_start: Tensor  # [N, C, 1]: from the state that enters the chunk to token i. Their gamma

    @property
    def to_end(self) -> Tensor:
        """[N, C, 1]: from token j to the state that leaves the chunk."""
        return self.between[:, -1].unsqueeze(2)

    @property
    def across(self) -> Tensor:
        """[N, 1, 1]: from the state that enters the chunk to the one that leaves it."""
        return self.from_start[:, -1:]


class Segments:
    """The matrices of zeros and ones that say which log-decays each factor of a chunk sums."""

    def __init__(self, chunk_size: int, device: torch.device) -> None:
        positions = torch.arange(chunk_size, device=device)
        t = positions.view(-1, 1, 1)
        i = positions.view(-1, 1)
        j = positions
        self.chunk_size = chunk_size
        self._between = ((j < t) & (t <= i)).flatten(1).float()  # [t, (i, j)]
        self._from_start = (t <= i).flatten(1).float()  # [t, i]
        self._causal_mask = RESET * (j > i).flatten().float()

    def decay(self, log_decay: Tensor) -> Decay:
        """Compute the factors of chunks whose log-decays are [N, C, 1]."""
        terms = log_decay.squeeze(2)
        between = _factors(torch.addmm(self._causal_mask, terms, self._between))
        from_start = _factors(terms @ self._from_start)
        return Decay(between.unflatten(1, (self.chunk_size, -1)), from_start.unsqueeze(2))

    def decay_backward(self, grad_sums: Decay) -> Tensor:
        """Compute the log-decays' gradient from the gradients of the factors' logarithms."""
        grad = grad_sums.between.flatten(1) @ self._between.T
        grad.addmm_(grad_sums.from_start.flatten(1), self._from_start.T)
        return grad.unsqueeze(2)


def _factors(sums: Tensor) -> Tensor:
    """Exponentiate in place, with 0 for what is negligible."""
    return exp_(torch.threshold_(sums, NEGLIGIBLE, -torch.inf))
