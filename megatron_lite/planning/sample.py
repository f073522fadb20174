"""A model with only one block of each kind, from which the sizes of a deep model follow quickly."""

import re
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from megatron_lite.config.model import LayerSpec, ModelSpec
from megatron_lite.config.model_options import ModelOptions
from megatron_lite.config.optimizer import ParameterGroup
from megatron_lite.model.gpt import ONE_RANK, GPTModel, meta_model
from megatron_lite.model.recipe import Recipe
from megatron_lite.parallel.groups import groups_without_ranks
from megatron_lite.parallel.layout import Layout
from megatron_lite.parallel.parameters import Parameter, parameters_of
from megatron_lite.parallel.pipeline.stages import Chunk

_MAY_MATCH_A_NUMBER = re.compile(r"[\d?[]")  # in a glob


class ModelSample(NamedTuple):
    """One rank's model on the meta device, in which a block stands for all that are like it."""

    model: GPTModel
    stand_ins: list[int]  # for each block of the whole model, the number of the one that is built

    def counted_parameters(self) -> dict[Parameter, int]:
        """Each parameter, with the number of the whole model's parameters that it stands for."""
        counts = dict.fromkeys(parameters_of(self.model), 1)
        for number, count in Counter(self.stand_ins).items():
            counts |= dict.fromkeys(parameters_of(self.model.layers[number]), count)
        return counts


@lru_cache(maxsize=16)
def sample_of(
    spec: ModelSpec, recipe: Recipe, layout: Layout = ONE_RANK, vocab_multiple: int = 1
) -> ModelSample:
    """Build the first layer with each spec, or all layers if their numbers can tell them apart."""
    if recipe.changes_model or any(map(_may_tell_layers_apart, recipe.parameter_groups)):
        model = meta_model(spec, recipe, layout, vocab_multiple)
        return ModelSample(model, list(range(spec.num_blocks)))

    firsts: dict[LayerSpec, int] = {}
    stand_ins = [firsts.setdefault(layer, number) for number, layer in enumerate(spec.layers)]
    stand_ins += range(spec.num_layers, spec.num_blocks)  # every MTP module is built
    chunks = [Chunk(range(number, number + 1)) for number in firsts.values()]
    options = ModelOptions(vocab_multiple=vocab_multiple)
    model = GPTModel(spec, options, groups_without_ranks(layout), chunks, recipe)
    return ModelSample(model, stand_ins)


def _may_tell_layers_apart(group: ParameterGroup) -> bool:
    """Whether a group's globs, or its own update rule, can depend on the number in a name."""
    globs = (group.glob, *group.excluding)
    return group.rule is not None or any(map(_MAY_MATCH_A_NUMBER.search, globs))
