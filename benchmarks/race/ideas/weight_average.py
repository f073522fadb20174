"""A moving average of the blocks' matrices, which takes their place at the run's last step."""

from muon_parts import muon_direction, shape_scale

from megatron_lite.api import ParameterGroup, Recipe, UpdateRule

AVERAGED_STEPS = 30
LAST_RATE = 0.0026  # over 300 steps, the preset is below this only in its warm-up and its last step
WARMUP_STEPS = 100  # at most


class AveragedMuon(UpdateRule):
    states = ("momentum", "average")
    needs_whole_matrices = True

    def update(self, weight, gradient, state, lr, weight_decay, step):
        direction = muon_direction(gradient, state["momentum"])
        weight -= lr * shape_scale(weight) * direction
        state["average"].lerp_(weight, 1 / AVERAGED_STEPS)
        is_last_step = (lr < LAST_RATE) & (step > WARMUP_STEPS)
        weight.copy_(state["average"].where(is_last_step, weight))


recipe = Recipe(parameter_groups=[ParameterGroup(role="matrix", rule=AveragedMuon())])
