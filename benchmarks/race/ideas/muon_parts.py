"""The parts of Muon that the ideas in this folder have in common. It is no recipe itself."""

import math

from megatron_lite.optim.muon import newton_schulz

MOMENTUM = 0.9
NEWTON_SCHULZ_STEPS = 5


def muon_direction(gradient, momentum):
    """Update the momentum in place, and return the orthogonalised Nesterov direction."""
    momentum.lerp_(gradient, 1 - MOMENTUM)
    nesterov = gradient.lerp(momentum, MOMENTUM)
    return newton_schulz(nesterov.unsqueeze(0), NEWTON_SCHULZ_STEPS, nesterov.dtype).squeeze(0)


def shape_scale(weight):
    """The factor on the step of a matrix with more rows than columns."""
    rows, columns = weight.shape
    return math.sqrt(max(1, rows / columns))
