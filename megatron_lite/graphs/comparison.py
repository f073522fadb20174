"""Comparing two results of one computation, on a device that has no room for both."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

SAMPLES = 1021  # of each tensor, evenly spread
SLIGHT = 1e-3  # a tensor this much smaller than the others holds mostly rounding errors


class Snapshot:
    """The present values of some tensors, kept on the host."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors
        self._values = [x.to("cpu", copy=True) for x in tensors]

    def restore(self) -> None:
        for x, values in zip(self.tensors, self._values, strict=True):
            x.data.copy_(values)


@dataclass(frozen=True)
class Fingerprint:
    """The norms of some tensors, and a sample of each, on the host."""

    norms: Tensor
    samples: list[Tensor]
    tolerance: float  # the share of its norm by which another result of a tensor may differ

    @classmethod
    def of(cls, tensors: Sequence[Tensor], tolerance: float) -> "Fingerprint":
        # An odd stride meets every column of a matrix whose width is a power of two.
        samples = [x.flatten()[:: x.numel() // SAMPLES | 1] for x in tensors]
        on_host = torch.cat(samples).float().cpu().split([len(sample) for sample in samples])
        norms = torch.stack([torch.linalg.vector_norm(x, dtype=torch.float32) for x in tensors])
        return cls(norms.cpu(), list(on_host), tolerance)

    @property
    def is_finite(self) -> bool:
        return bool(self.norms.isfinite().all())

    def is_near(self, other: "Fingerprint") -> bool:
        """NaN is near to nothing."""
        pairs = zip(self.samples, other.samples, strict=True)
        sample_errors = torch.stack([(ours - theirs).norm() for ours, theirs in pairs])
        sample_norms = torch.stack([sample.norm() for sample in self.samples])
        norm_errors = (self.norms - other.norms).abs()
        return self._allows(sample_errors, sample_norms) and self._allows(norm_errors, self.norms)

    def _allows(self, errors: Tensor, norms: Tensor) -> bool:
        return bool((errors <= self.tolerance * (norms + SLIGHT * norms.median())).all())
