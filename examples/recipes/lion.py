"""Lion for the blocks' matrices. All else stays with AdamW.

Chen et al., "Symbolic Discovery of Optimization Algorithms" (2023),
https://arxiv.org/abs/2302.06675
"""

from megatron_lite.api import ParameterGroup, Recipe, UpdateRule


class Lion(UpdateRule):
    states = ("momentum",)

    def update(self, weight, gradient, state, lr, weight_decay, step):
        direction = state["momentum"].lerp(gradient, 0.1).sign()
        weight -= lr * (direction + weight_decay * weight)
        state["momentum"].lerp_(gradient, 0.01)


# Each element moves by the whole rate, so Lion wants a lower one than AdamW, and more decay.
matrices = ParameterGroup(role="matrix", rule=Lion(), lr_scale=0.3, weight_decay=0.3)
recipe = Recipe(parameter_groups=[matrices])
