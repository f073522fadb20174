"""The parameter groups that flags stand for, which are added to those of a run's recipe."""

from dataclasses import replace

from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.arguments.flags.optimizer import OptimizerConfig
from megatron_lite.config.optimizer import ROUTER_MATRICES, ParameterGroup
from megatron_lite.messages import UserError
from megatron_lite.model.recipe import Recipe


def with_parameter_groups(recipe: Recipe, config: OptimizerConfig, has_experts: bool) -> Recipe:
    """Add the parameter groups of --freeze, muP, the embeddings' weight decay and --lr-scale."""
    groups = list(recipe.parameter_groups)
    for glob in config.freeze:
        groups.append(ParameterGroup(glob, frozen=True))
    if config.width != 1 and config.optimizer != "muon":  # Muon scales its own steps
        groups.append(ParameterGroup(role="matrix", lr_scale=1 / config.width))
    elif config.width != 1 and config.muon.moe_router_skip_muon and has_experts:
        groups.append(ParameterGroup(ROUTER_MATRICES, lr_scale=1 / config.width))
    if not config.embedding_weight_decay:
        groups.append(ParameterGroup("*_embeddings.weight", weight_decay=0.0))
    for word in config.lr_scale:
        groups.append(_lr_scale_group(word))
    return replace(recipe, parameter_groups=groups)


def with_decay_of_qk_norms(recipe: Recipe, architecture: Architecture) -> Recipe:
    """Add the parameter groups of --apply-wd-to-qk-layernorm, before any that may overrule them."""
    groups = [ParameterGroup(glob, decays_vectors=True) for glob in architecture.qk_norm_globs]
    return replace(recipe, parameter_groups=[*groups, *recipe.parameter_groups])


def _lr_scale_group(word: str) -> ParameterGroup:
    """Parse one GLOB=FACTOR of --lr-scale."""
    try:
        glob, factor = word.rsplit("=", 1)
        return ParameterGroup(glob, lr_scale=float(factor))
    except (ValueError, UserError):
        raise UserError(
            f"--lr-scale {word} is not GLOB=FACTOR, from 0 to 3e38, as in 'blocks.*=0.5'"
        ) from None
