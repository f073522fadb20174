"""The sizes of a model's buckets and the costs of its blocks.

They come from the model that training uses, built with no memory, so a recipe's parts count too.
"""

import contextlib
import math
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import nn

from megatron_lite.arguments.flags.model import Architecture, ModelOptionFlags
from megatron_lite.arguments.flags.optimizer import OptimizerConfig
from megatron_lite.arguments.model_options import model_options
from megatron_lite.arguments.model_spec import model_spec
from megatron_lite.kernels.document_mask import Mask
from megatron_lite.messages import UserError, first_line, log
from megatron_lite.model.block import run_block
from megatron_lite.model.forward_pass import ForwardPass
from megatron_lite.model.gpt import NO_LAYERS, GPTModel, meta_model
from megatron_lite.model.microbatch import Microbatch
from megatron_lite.model.mla import LatentAttention
from megatron_lite.model.recipe import NO_RECIPE, Recipe
from megatron_lite.model.router import Router
from megatron_lite.optim.checks import check_groups
from megatron_lite.optim.default_rule import rule_of
from megatron_lite.parallel.groups import Groups
from megatron_lite.parallel.layout import Layout
from megatron_lite.parallel.parameters import parameters_of, tensors_of
from megatron_lite.parallel.zero.bucket import divide, round_up, state_types
from megatron_lite.planning.trace import BlockCost, block_cost
from megatron_lite.torch_internals import tensors_without_memory

_OF_EVERY_MODULE = set(vars(nn.Module()))


class BucketSize(NamedTuple):
    elements: int
    trained_over: str
    is_trained: bool
    state_bytes: float  # of the update rules, for each element
    matrix_elements: int  # those under a rule that needs whole matrices, such as Muon
    largest_matrix: int
    ranks: int = 1  # that shard it
    slot: int | None = None  # of the two in which sharded blocks take turns; None outside blocks


@lru_cache(maxsize=64)
def bucket_sizes(
    architecture: Architecture,
    recipe: Recipe,
    optimizer: OptimizerConfig,
    layout: Layout,
    pad_to: int,
) -> dict[str, tuple[BucketSize, ...]]:
    """By a layer's number or another module's name. Refuses a recipe that could not train."""
    model = meta_model(model_spec(architecture), recipe, replace(layout, expert=1), pad_to)
    check_groups(model, recipe.parameter_groups)
    for name, kind in (("num_experts", Router), ("multi_latent_attention", LatentAttention)):
        if getattr(architecture, name) and not any(isinstance(m, kind) for m in model.modules()):
            flag = "--" + name.replace("_", "-")
            raise UserError(f"the recipe {recipe.title} replaces all that {flag} builds; remove it")
    sizes: dict[str, tuple[BucketSize, ...]] = {}
    blocks = list(model.blocks.values())
    for _, members in divide(model, blocks, recipe.parameter_groups, rule_of(optimizer.rule)):
        first, is_trained = members[0][0].spec, members[0][1] is not None
        elements, states, in_matrices, matrices = 0, 0, 0, []
        for parameter, treatment in members:
            count = parameter.numel() // (layout.expert if first.is_stacked else 1)
            elements += round_up(count)
            if treatment:
                types = state_types(treatment.rule, optimizer.bf16_states).values()
                states += round_up(count) * sum(dtype.itemsize for dtype in types)
            if treatment and treatment.rule.needs_whole_matrices:
                in_matrices += count
                matrices += treatment.rule.matrices_of(parameter.spec)
        largest = max((matrix.size for matrix in matrices), default=0)
        each = states / max(elements, 1)
        size = BucketSize(elements, first.trained_over, is_trained, each, in_matrices, largest)
        owner = first.name.removeprefix("blocks.").partition(".")[0]
        sizes[owner] = (*sizes.get(owner, ()), size)
    return sizes


def parameter_count(
    architecture: Architecture, recipe: Recipe = NO_RECIPE, *, active: bool = False
) -> int:
    """With no padding or multi-token prediction, and a tied embedding counted once. The active
    parameters leave out the experts that a token does not choose."""
    ahead = tuple(f"blocks.{n}." for n in range(architecture.num_layers, architecture.num_blocks))
    count = 0
    for spec in (p.spec for p in parameters_of(meta_model(model_spec(architecture), recipe))):
        if not spec.name.startswith(ahead):
            is_chosen, shape = active and spec.is_stacked, spec.global_shape
            count += math.prod((architecture.moe_router_topk, *shape[1:]) if is_chosen else shape)
    return count


@lru_cache(maxsize=64)
def block_costs(
    architecture: Architecture,
    recipe: Recipe,
    options: ModelOptionFlags,
    groups: Groups,
    shape: tuple[int, int],
    documents: bool = False,
    dtype: torch.dtype = torch.float32,
) -> list[BlockCost]:
    """Of each layer, for a microbatch of this shape. One block of each kind is run."""
    firsts, costs = _first_alike(architecture, recipe), {}
    model = GPTModel(model_spec(architecture), model_options(options), groups, NO_LAYERS, recipe)
    for number in set(firsts):
        try:
            costs[number] = _cost(model, number, shape, documents, dtype, options.compile)
        except Exception as error:
            if not recipe.runs_in_blocks:
                raise
            log.warning(
                "a usual block stands in for the recipe's in estimates: %s", first_line(error)
            )
            usual = block_costs(architecture, NO_RECIPE, options, groups, shape, documents, dtype)
            costs[number] = usual[number]
    return [costs[number] for number in firsts]


@lru_cache(maxsize=4)
def _first_alike(architecture: Architecture, recipe: Recipe) -> list[int]:
    """For each block, the first that has the same build and window, and so the same cost."""
    built_like = first_of_each_kind(meta_model(model_spec(architecture), recipe).layers)
    kinds = [(built_like[n], architecture.window_of(n)) for n in range(architecture.num_blocks)]
    return [kinds.index(kind) for kind in kinds]


def _cost(
    model: GPTModel,
    number: int,
    shape: tuple[int, int],
    documents: bool,
    dtype: torch.dtype,
    compiled: bool,
) -> BlockCost:
    device = model.groups.device
    mask = Mask.of(torch.zeros(shape[::-1], dtype=torch.int32), device) if documents else None
    with torch.device("meta"):
        block = model.make_layer(number)
    with tensors_without_memory() if device.type == "cpu" else contextlib.nullcontext():
        for module in block.modules():
            for name, old in list(module.named_buffers(recurse=False)):
                setattr(module, name, torch.empty(old.shape, dtype=old.dtype, device=device))
            for name, old in list(module.named_parameters(recurse=False)):
                new: Any = torch.nn.Parameter(torch.empty(old.shape, dtype=dtype, device=device))
                new.main_grad = torch.empty(old.shape, device=device)
                setattr(module, name, new)
        ids = torch.empty(shape, dtype=torch.int32, device=device)
        batch = Microbatch(ids, ids, ids, ids, mask, sample_keys=ids[0])
        x = torch.empty(model.activation_shape(batch), dtype=dtype, device=device)
        inputs = ForwardPass(model, batch).block_inputs(number, {})
        rest = inputs._replace(layer_key=ids[0, 0]), model.recipe.after_block
        return block_cost(lambda x: run_block(block, x, *rest)[0], x, compiled, inputs.window)


def first_of_each_kind(layers: dict[int, nn.Module]) -> dict[int, int]:
    """For each layer, the first that is built just like it."""
    firsts: dict[str, int] = {}
    return {n: firsts.setdefault(repr(attributes_of(layer)), n) for n, layer in layers.items()}


def attributes_of(layer: nn.Module) -> dict[str, str]:
    """All that makes it what it is, but for its tensors' values."""
    found = {name: f"{x.shape} {x.requires_grad}" for name, x in tensors_of(layer).items()}
    for prefix, module in layer.named_modules():
        own = {key: x for key, x in vars(module).items() if key not in _OF_EVERY_MODULE}
        found |= {f"{prefix}.{key}".lstrip("."): repr(x) for key, x in own.items()}
        found[prefix] = repr(type(module))
    return found
