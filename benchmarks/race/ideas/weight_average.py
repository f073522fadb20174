"""A moving average of the blocks' matrices, which takes their place at the run's last step."""

import math

from megatron_lite.api import ParameterGroup, Recipe, UpdateRule
from megatron_lite.optim.muon import newton_schulz

MOMENTUM = 0.9
AVERAGED_STEPS = 30
LAST_RATE = 0.0026  # over 300 steps, the preset is below this only in its warm-up and its last step
WARMUP_STEPS = 100  # at most


class AveragedMuon(UpdateRule):
    states = ("momentum", "average")
    needs_whole_matrices = True

    def update(self, weight, gradient, state, lr, weight_decay, step):
        state["momentum"].lerp_(gradient, 1 - MOMENTUM)
        direction = gradient.lerp(state["momentum"], MOMENTUM)
        direction = newton_schulz(direction.unsqueeze(0), 5, direction.dtype).squeeze(0)
        rows, columns = weight.shape
        weight -= lr * math.sqrt(max(1, rows / columns)) * direction
        state["average"].lerp_(weight, 1 / AVERAGED_STEPS)
        is_last_step = (lr < LAST_RATE) & (step > WARMUP_STEPS)
        weight.copy_(state["average"].where(is_last_step, weight))


recipe = Recipe(parameter_groups=[ParameterGroup(role="matrix", rule=AveragedMuon())])
