"""Weight decay only where it agrees with the update.

Chen et al., "Cautious Weight Decay" (2025), https://arxiv.org/abs/2510.12402
"""

import math

from megatron_lite.api import ParameterGroup, Recipe, UpdateRule
from megatron_lite.optim.muon import newton_schulz

MOMENTUM = 0.9
DECAY = 0.2


class CautiousMuon(UpdateRule):
    states = ("momentum",)
    needs_whole_matrices = True

    def update(self, weight, gradient, state, lr, weight_decay, step):
        state["momentum"].lerp_(gradient, 1 - MOMENTUM)
        direction = gradient.lerp(state["momentum"], MOMENTUM)
        direction = newton_schulz(direction.unsqueeze(0), 5, direction.dtype).squeeze(0)
        rows, columns = weight.shape
        agrees = direction * weight >= 0
        weight -= lr * (math.sqrt(max(1, rows / columns)) * direction + DECAY * agrees * weight)


recipe = Recipe(parameter_groups=[ParameterGroup(role="matrix", rule=CautiousMuon())])
