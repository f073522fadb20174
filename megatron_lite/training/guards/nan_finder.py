"""Finding when in a step a rank first met a NaN or an infinity, before collectives spread it."""

import torch
from torch import Tensor

from megatron_lite.parallel.groups import Groups

# Moments order a step's events over all ranks. A forward pass's is its chunk's depth in the model.
# A backward pass's is this, less its pipeline stage.
BACKWARD_MOMENT = 2**20
WEIGHTS_MOMENT = -1  # the weights were not finite before the step began


class NanFinder:
    """A `StepObserver` that notes the earliest moment of a step with a value that is not finite.

    It never waits for the device, and changes `first_fault` in place, so it works in a CUDA graph.
    """

    def __init__(self, groups: Groups) -> None:
        self.first_fault = torch.full((), torch.inf, device=groups.device)  # infinite if none
        self._has_peers = groups.world.size > 1  # or else there is only one rank to suspect
        self._backward_moment = BACKWARD_MOMENT - groups.pipeline.index

    def begin_step(self) -> None:
        self.first_fault.fill_(torch.inf)

    def see_activations(self, activations: Tensor, depth: int) -> None:
        self._check(activations, depth)

    def see_gradients(self, gradients: Tensor) -> None:
        self._check(gradients, self._backward_moment)

    def _check(self, values: Tensor, moment: int) -> None:
        """Lower `first_fault` to `moment`, unless the sum of `values` is finite."""
        if self._has_peers:
            is_finite = values.sum(dtype=torch.float32).isfinite()
            earliest = self.first_fault.clamp(max=moment)
            torch.where(is_finite, self.first_fault, earliest, out=self.first_fault)
