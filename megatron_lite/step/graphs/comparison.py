"""Comparing two results of one computation, on a device that has no room for both."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

SAMPLES_PER_TENSOR = 1021  # roughly; they are evenly spread
# A tensor whose norm is this share of the median norm, or less, holds mostly rounding errors.
NEGLIGIBLE_SHARE = 1e-3


class Snapshot:
    """A copy of some tensors' values in the host's memory, from which they can be restored."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors
        self._values = [x.to("cpu", copy=True) for x in tensors]

    def restore(self) -> None:
        for x, values in zip(self.tensors, self._values, strict=True):
            x.data.copy_(values)


@dataclass(frozen=True)
class Fingerprint:
    """A small summary by which two results are compared: each tensor's norm, and a sample of it."""

    norms: Tensor
    samples: list[Tensor]
    tolerance: float  # the relative error that is allowed between two results of a tensor

    @classmethod
    def of(cls, tensors: Sequence[Tensor], tolerance: float) -> "Fingerprint":
        """Take the fingerprint of some tensors, and bring it to the host."""
        samples = [_sample_of(x) for x in tensors]
        lengths = [len(sample) for sample in samples]
        on_host = torch.cat(samples).float().cpu().split(lengths)
        norms = torch.stack([torch.linalg.vector_norm(x, dtype=torch.float32) for x in tensors])
        return cls(norms.cpu(), list(on_host), tolerance)

    @property
    def is_finite(self) -> bool:
        return bool(self.norms.isfinite().all())

    def is_near(self, other: "Fingerprint") -> bool:
        """Whether the norms and samples of both agree within the tolerance. NaN never agrees."""
        pairs = zip(self.samples, other.samples, strict=True)
        sample_errors = torch.stack([(ours - theirs).norm() for ours, theirs in pairs])
        sample_norms = torch.stack([sample.norm() for sample in self.samples])
        norm_errors = (self.norms - other.norms).abs()
        return self._allows(sample_errors, sample_norms) and self._allows(norm_errors, self.norms)

    def _allows(self, errors: Tensor, norms: Tensor) -> bool:
        """Whether each tensor's error is within the tolerance, relative to its norm."""
        limits = self.tolerance * (norms + NEGLIGIBLE_SHARE * norms.median())
        return bool((errors <= limits).all())


def _sample_of(x: Tensor) -> Tensor:
    """Evenly spaced elements of a tensor, or all those of a small one."""
    # An odd stride meets every column of a matrix whose width is a power of two.
    stride = (x.numel() // SAMPLES_PER_TENSOR) | 1
    return x.flatten()[::stride]
