"""A better-conditioned update: Muon's direction, with each neuron's size evened out over time.

Li et al., "NorMuon" (2025), https://arxiv.org/abs/2510.05491
"""

import math

from megatron_lite.api import ParameterGroup, Recipe, UpdateRule
from megatron_lite.optim.muon import newton_schulz

MOMENTUM = 0.9
VARIANCE_DECAY = 0.9


class NorMuon(UpdateRule):
    states = ("momentum", "variance")
    needs_whole_matrices = True

    def update(self, weight, gradient, state, lr, weight_decay, step):
        state["momentum"].lerp_(gradient, 1 - MOMENTUM)
        direction = gradient.lerp(state["momentum"], MOMENTUM)
        direction = newton_schulz(direction.unsqueeze(0), 5, direction.dtype).squeeze(0)
        rows, columns = weight.shape
        squares = direction.square().mean(1 if rows >= columns else 0, keepdim=True)
        state["variance"].lerp_(squares.expand_as(weight), 1 - VARIANCE_DECAY)
        even = direction * state["variance"].clamp(min=1e-10).rsqrt()
        even *= direction.norm() / even.norm().clamp(min=1e-10)
        weight -= lr * math.sqrt(max(1, rows / columns)) * even


recipe = Recipe(parameter_groups=[ParameterGroup(role="matrix", rule=NorMuon())])
