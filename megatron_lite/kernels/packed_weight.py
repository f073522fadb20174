"""An fp16 copy of an fp32 weight, which halves the memory that a step of generation has to read.

Most published models are stored in 16 bits, so such a copy loses nothing. FBGEMM's kernel widens it
as it reads it, and computes in fp32. A weight with more digits than that gets no copy.

Khudia et al., "FBGEMM" (2021), https://arxiv.org/abs/2101.05615
"""

from collections.abc import Callable

import torch
from torch import Tensor

from megatron_lite.torch_internals import fbgemm_linear, fbgemm_pack

ROWS_CHECKED_AT_ONCE = 64


class PackedWeight:
    """One weight's copy, which is made at its first use and again when the weight has changed."""

    def __init__(self) -> None:
        self.is_checked = False  # against the weight; clear it if that may have changed
        self._copy: object | None = None
        self._fingerprint = torch.empty(0)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A model that is copied or pickled leaves the packed values behind."""
        return PackedWeight, ()

    def linear(
        self, x: Tensor, weight: Tensor, plain_linear: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        """Compute x @ weight.T from the copy, or by `plain_linear` if the weight has none."""
        if not self.is_checked:
            self._follow(weight, plain_linear)
            self.is_checked = True
        if self._copy is None:
            return plain_linear(x, weight)
        y = fbgemm_linear(x.reshape(-1, x.shape[-1]), self._copy)
        return y.view(*x.shape[:-1], -1)

    def _follow(self, weight: Tensor, plain_linear: Callable[[Tensor, Tensor], Tensor]) -> None:
        """Make the copy match the weight, or drop it."""
        # A write through `.data` leaves no trace in torch's version counter. It does change the
        # weight's product with a random vector, which costs no more than one token.
        probe = torch.randn(1, weight.shape[1], generator=torch.Generator().manual_seed(0))
        if self._copy is not None and torch.equal(plain_linear(probe, weight), self._fingerprint):
            return
        self._copy = None
        if all(map(_fits_fp16, weight.split(ROWS_CHECKED_AT_ONCE))):
            self._fingerprint = plain_linear(probe, weight)
            self._copy = fbgemm_pack(weight)


def _fits_fp16(values: Tensor) -> bool:
    """Whether fp16 holds these values within fp32's own rounding. Only the tiniest may change."""
    error = values.half().float() - values
    return bool(error.norm() <= torch.finfo(torch.float32).eps * values.norm())
