"""A recipe of all the examples at once."""

from examples.recipes import geglu, grouped_adapter, lion, outlier_loss, repeats
from megatron_lite.api import Recipe

recipe = Recipe(
    mlp=geglu.GEGLU,
    block=grouped_adapter.recipe.block,
    after_block=outlier_loss.penalise_outliers,
    parameter_groups=[lion.matrices],
    dataset=repeats.Repeats,
)
