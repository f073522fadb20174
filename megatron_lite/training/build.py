"""Building this rank's part of the model, with its parameter store and its optimizer."""

import torch

from megatron_lite.allocation import allocating
from megatron_lite.arguments.model_options import model_options
from megatron_lite.arguments.model_spec import model_spec
from megatron_lite.config.parallel import SHARDS_WEIGHTS
from megatron_lite.kernels.fp8.casts import WeightCasts
from megatron_lite.kernels.fp8.matmul import require_fp8
from megatron_lite.model.gpt import GPTModel
from megatron_lite.optim.apex_adamw import require_apex
from megatron_lite.optim.default_rule import rule_of
from megatron_lite.optim.optimizer import Optimizer
from megatron_lite.parallel.groups import Groups
from megatron_lite.parallel.zero.store import ParameterStore
from megatron_lite.training.settings import Settings
from megatron_lite.training.trial.layers import try_recipe


@allocating("the weights, gradients and optimizer's states")
def build_model(settings: Settings, groups: Groups) -> tuple[GPTModel, Optimizer]:
    """Build this rank's model and optimizer. Their values are unset until `load_start`."""
    parallel = settings.parallel
    precision = settings.precision
    recipe = settings.recipe
    chunks = settings.stages[groups.pipeline.index]
    model = GPTModel(
        model_spec(settings.architecture),
        model_options(settings.model),
        groups,
        chunks,
        recipe,
        parallel.schedule,
    )
    if settings.optimizer.adam_impl == "apex":
        require_apex(groups.device)
    if settings.model.fp8.fp8_format:
        require_fp8(groups.device, settings.model.fp8.fp8_recipe)
        if parallel.zero_stage < SHARDS_WEIGHTS:  # the casts would be unsharded on every rank
            model.fp8_weights = WeightCasts()
    if recipe.runs_in_blocks:
        try_recipe(model, settings)
    store = ParameterStore(
        model,
        list(model.blocks.values()),
        groups,
        rule_of(settings.optimizer.rule),
        recipe.parameter_groups,
        dtype=getattr(torch, precision.name),
        zero_stage=parallel.zero_stage,
        bf16_states=settings.optimizer.bf16_states,
        overlap=parallel.overlap,
        reduce_dtype=torch.bfloat16 if precision.reduces_in_bf16 else torch.float32,
    )
    model.store = store
    return model, Optimizer(store, settings.optimizer.clip_grad)
