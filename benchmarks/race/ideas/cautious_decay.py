"""Weight decay only where it agrees with the update.

Chen et al., "Cautious Weight Decay" (2025), https://arxiv.org/abs/2510.12402
"""

from muon_parts import muon_direction, shape_scale

from megatron_lite.api import ParameterGroup, Recipe, UpdateRule

DECAY = 0.2


class CautiousMuon(UpdateRule):
    states = ("momentum",)
    needs_whole_matrices = True

    def update(self, weight, gradient, state, lr, weight_decay, step):
        direction = muon_direction(gradient, state["momentum"])
        agrees = direction * weight >= 0
        weight -= lr * (shape_scale(weight) * direction + DECAY * agrees * weight)


recipe = Recipe(parameter_groups=[ParameterGroup(role="matrix", rule=CautiousMuon())])
