"""A model's parameter count, and the sizes of the buckets in which ZeRO stores its parameters.

Both come from the model that training uses, built on the meta device, so a recipe's parts count.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.arguments.flags.optimizer import OptimizerConfig
from megatron_lite.arguments.model_spec import model_spec
from megatron_lite.config.model import (
    AttentionSpec,
    GatedDeltaNetSpec,
    LatentAttentionSpec,
    Mamba2Spec,
    ModelSpec,
)
from megatron_lite.config.model_options import ModelOptions
from megatron_lite.messages import UserError
from megatron_lite.model.attention import Attention
from megatron_lite.model.gated_delta_net import GatedDeltaNet
from megatron_lite.model.gpt import ONE_RANK, GPTModel
from megatron_lite.model.mamba import Mamba2
from megatron_lite.model.mla import LatentAttention
from megatron_lite.model.recipe import NO_RECIPE, Recipe
from megatron_lite.model.router import Router
from megatron_lite.optim.checks import check_groups
from megatron_lite.optim.default_rule import rule_of
from megatron_lite.parallel.groups import groups_without_ranks
from megatron_lite.parallel.layout import Layout
from megatron_lite.parallel.pipeline.stages import Chunk
from megatron_lite.parallel.zero.bucket import Member, divide, round_up, state_types
from megatron_lite.planning.sample import sample_of


class BucketSize(NamedTuple):
    """The size of one of a rank's flat buffers of parameters, before ZeRO shards it."""

    elements: int
    trained_over: str  # the layout's axis of the ranks that hold the same parameters
    is_trained: bool  # and not frozen
    state_bytes: float  # of the optimizer's states, in the mean for an element
    matrix_elements: int  # those under an update rule that needs unsharded matrices, such as Muon
    largest_matrix: int  # the elements of the largest such matrix
    # `Workload.buckets` fills in these two, which depend on the layout and the stage.
    ranks: int = 1  # that ZeRO shards the bucket over
    slot: int | None = None  # the parity of its block's double buffer; None outside the blocks

    @property
    def is_in_block(self) -> bool:
        return self.slot is not None


# Buckets by the module that they belong to: a block's number as text, or another module's name.
BucketsByModule = dict[str, tuple[BucketSize, ...]]


def parameter_count(
    architecture: Architecture, recipe: Recipe = NO_RECIPE, *, active: bool = False, role: str = ""
) -> int:
    """Count a model's parameters, without padding or MTP modules, and a tied embedding once.

    With `active`, the experts that a token does not choose are left out. With a `role`, only the
    parameters of that role count.
    """
    spec = model_spec(architecture)
    mtp_prefixes = tuple(f"blocks.{number}." for number in range(spec.num_layers, spec.num_blocks))
    moe = spec.moe
    count = 0
    for parameter, copies in sample_of(spec, recipe).counted_parameters().items():
        if parameter.spec.name.startswith(mtp_prefixes):
            continue
        if role and parameter.spec.role != role:
            continue
        shape = parameter.spec.global_shape
        if active and moe and parameter.spec.is_stacked:  # [experts, ...]
            shape = (moe.router.top_k, *shape[1:])
        count += copies * math.prod(shape)
    return count


@lru_cache(maxsize=16)
def modules_outside_blocks(
    spec: ModelSpec, recipe: Recipe, is_first: bool, is_last: bool
) -> list[str]:
    """Name the embeddings, hooks, norms and output layer that the model puts on a pipeline stage.

    `is_first` and `is_last` say which ends of the model the stage holds.
    """
    no_layers = Chunk(range(0), is_first, is_last)
    model = GPTModel(spec, ModelOptions(), groups_without_ranks(ONE_RANK), [no_layers], recipe)
    return [name for name, module in model.named_children() if module is not model.blocks]


@lru_cache(maxsize=64)
def bucket_sizes(
    spec: ModelSpec,
    recipe: Recipe,
    optimizer: OptimizerConfig,
    layout: Layout,
    vocab_multiple: int,
) -> BucketsByModule:
    """Size one rank's buckets for every module of the model. Refuses a recipe that cannot train."""
    # One model serves every expert size, since expert parallelism only divides the experts' count.
    model, stand_ins = sample_of(spec, recipe, replace(layout, expert=1), vocab_multiple)
    check_groups(model, recipe.parameter_groups)
    if spec.moe:
        _require_module(model, Router, "--num-experts")
    if isinstance(spec.attention, AttentionSpec) and spec.attention.output_gate:
        _require_module(model, Attention, "--attention-output-gate")
    mixers = [layer.mixer for layer in spec.layers]
    if any(isinstance(mixer, AttentionSpec) and mixer.value_embeddings for mixer in mixers):
        _require_module(model, Attention, "--value-embedding-freq")
    if any(isinstance(layer.mixer, LatentAttentionSpec) for layer in spec.layers):
        _require_module(model, LatentAttention, "--multi-latent-attention")
    if any(isinstance(layer.mixer, GatedDeltaNetSpec) for layer in spec.layers):
        _require_recurrent_module(model, GatedDeltaNet)
    if any(isinstance(layer.mixer, Mamba2Spec) for layer in spec.layers):
        _require_recurrent_module(model, Mamba2)

    sizes: BucketsByModule = {}
    blocks = list(model.blocks.values())
    for _, members in divide(model, blocks, recipe.parameter_groups, rule_of(optimizer.rule)):
        size = _bucket_size(members, layout.expert, optimizer.bf16_states)
        parameter_name = members[0].parameter.spec.name
        module = parameter_name.removeprefix("blocks.").partition(".")[0]
        sizes[module] = (*sizes.get(module, ()), size)
    for number, stand_in in enumerate(stand_ins):
        if str(stand_in) in sizes:
            sizes[str(number)] = sizes[str(stand_in)]
    return sizes


def _require_module(model: GPTModel, kind: type, flag: str) -> None:
    """Refuse a recipe that has left the model without any module of the `kind` that `flag` adds."""
    if not any(isinstance(module, kind) for module in model.modules()):
        raise UserError(
            f"the recipe {model.recipe.title} replaces all that {flag} builds; remove it"
        )


def _require_recurrent_module(model: GPTModel, kind: type) -> None:
    """Refuse a recipe whose attention has taken the place of every recurrent layer of a kind."""
    if not any(isinstance(module, kind) for module in model.modules()):
        raise UserError(
            f"the recipe {model.recipe.title} replaces every {kind.__name__} that the flags ask "
            "for; let it return None where layer.spec.attention is None, or remove those flags"
        )


def _bucket_size(
    members: Sequence[Member], expert_ranks: int, bf16_states: Sequence[str]
) -> BucketSize:
    """Size the bucket that holds these parameters, with any experts divided among their ranks."""
    first = members[0]  # the members are all experts or all dense, and all trained or all frozen
    divisor = expert_ranks if first.parameter.spec.is_stacked else 1
    elements = 0
    state_bytes = 0
    matrix_elements = 0
    largest_matrix = 0
    for parameter, options in members:
        count = parameter.numel() // divisor
        elements += round_up(count)
        if options is None:  # frozen
            continue
        dtypes = state_types(options.rule, bf16_states).values()
        state_bytes += round_up(count) * sum(dtype.itemsize for dtype in dtypes)
        if options.rule.needs_whole_matrices:
            matrix_elements += count
            for matrix in options.rule.matrices_of(parameter.spec):
                largest_matrix = max(largest_matrix, matrix.size)
    return BucketSize(
        elements=elements,
        trained_over=first.parameter.spec.trained_over,
        is_trained=first.options is not None,
        state_bytes=state_bytes / max(elements, 1),
        matrix_elements=matrix_elements,
        largest_matrix=largest_matrix,
    )
