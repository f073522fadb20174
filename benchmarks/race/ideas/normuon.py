"""A better-conditioned update: Muon's direction, with each neuron's size evened out over time.

Li et al., "NorMuon" (2025), https://arxiv.org/abs/2510.05491
"""

from muon_parts import muon_direction, shape_scale

from megatron_lite.api import ParameterGroup, Recipe, UpdateRule

VARIANCE_DECAY = 0.9


class NorMuon(UpdateRule):
    states = ("momentum", "variance")
    needs_whole_matrices = True

    def update(self, weight, gradient, state, lr, weight_decay, step):
        direction = muon_direction(gradient, state["momentum"])
        rows, columns = weight.shape
        squares = direction.square().mean(1 if rows >= columns else 0, keepdim=True)
        state["variance"].lerp_(squares.expand_as(weight), 1 - VARIANCE_DECAY)
        even = direction * state["variance"].clamp(min=1e-10).rsqrt()
        even *= direction.norm() / even.norm().clamp(min=1e-10)
        weight -= lr * shape_scale(weight) * even


recipe = Recipe(parameter_groups=[ParameterGroup(role="matrix", rule=NorMuon())])
