"""Giving this rank's model its FP8 casts, its parameter store and its optimizer."""

import torch

from megatron_lite.arguments.flags.fp8 import Fp8Config
from megatron_lite.arguments.flags.optimizer import OptimizerConfig, PrecisionConfig
from megatron_lite.arguments.flags.parallel import ParallelConfig
from megatron_lite.config.parallel import SHARDS_WEIGHTS
from megatron_lite.kernels.fp8.casts import WeightCasts
from megatron_lite.kernels.fp8.matmul import require_fp8
from megatron_lite.model.gpt import GPTModel
from megatron_lite.optim.default_rule import rule_of
from megatron_lite.optim.optimizer import Optimizer
from megatron_lite.parallel.zero.store import ParameterStore


def prepare_fp8(model: GPTModel, config: Fp8Config, zero_stage: int) -> None:
    """Refuse a device that lacks the FP8 recipe, and give the model a cache of its cast weights."""
    require_fp8(model.groups.device, config.fp8_recipe)
    if zero_stage < SHARDS_WEIGHTS:  # the casts would be unsharded on every rank
        model.fp8_weights = WeightCasts()


def build_optimizer(
    model: GPTModel, config: OptimizerConfig, precision: PrecisionConfig, parallel: ParallelConfig
) -> Optimizer:
    """Build the store, which gives the model its memory, and the optimizer over it."""
    store = ParameterStore(
        model,
        list(model.blocks.values()),
        model.groups,
        rule_of(config.rule),
        model.recipe.parameter_groups,
        dtype=getattr(torch, precision.name),
        zero_stage=parallel.zero_stage,
        bf16_states=config.bf16_states,
        overlap=parallel.overlap,
        reduce_dtype=torch.bfloat16 if precision.reduces_in_bf16 else torch.float32,
    )
    model.store = store
    return Optimizer(store, config.clip_grad)
