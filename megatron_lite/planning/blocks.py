"""The sizes of a model's buckets and the costs of its blocks, from the model itself."""

import contextlib
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from megatron_lite.flags.model import Architecture, ModelOptions
from megatron_lite.flags.optimizer import OptimizerConfig
from megatron_lite.kernels.attention import Mask
from megatron_lite.layout.ranks import Layout
from megatron_lite.messages import UserError, first_line, log
from megatron_lite.model.context import run_block
from megatron_lite.model.gpt import NO_LAYERS, GPTModel, Microbatch, first_of_each_kind, outline
from megatron_lite.model.latent import LatentAttention
from megatron_lite.model.router import Router
from megatron_lite.optim.muon import rule_of
from megatron_lite.optim.rules import check_groups
from megatron_lite.parallel.groups import Groups
from megatron_lite.planning.trace import BlockCost, block_cost
from megatron_lite.recipe import NO_RECIPE, Recipe
from megatron_lite.state.bucket import divide, round_up, state_types
from megatron_lite.state.parameters import parameters_of
from megatron_lite.torch_internals import tensors_without_memory


class BucketSize(NamedTuple):
    elements: int
    state_bytes: float | None  # of the update rules, for each element; None if it is frozen
    trained_over: str
    in_block: bool
    stepped_whole: int  # its elements under rules of whole matrices
    largest: int  # of those matrices


@lru_cache(maxsize=64)
def bucket_sizes(
    architecture: Architecture,
    recipe: Recipe,
    optimizer: OptimizerConfig,
    layout: Layout,
    pad_to: int,
) -> dict[str, tuple[BucketSize, ...]]:
    """By a layer's number or another module's name. Refuses groups that could not train."""
    model = outline(architecture, recipe, replace(layout, expert=1), pad_to)
    sizes: dict[str, tuple[BucketSize, ...]] = {}
    groups, blocks = recipe.parameter_groups, list(model.blocks.values())
    check_groups(model, groups)
    for name, kind in (("num_experts", Router), ("multi_latent_attention", LatentAttention)):
        if getattr(architecture, name) and not any(isinstance(m, kind) for m in model.modules()):
            flag = "--" + name.replace("_", "-")
            raise UserError(f"the recipe {recipe.title} replaces all that {flag} builds; remove it")
    for block, members in divide(model, blocks, groups, rule_of(optimizer)):
        ranks = layout.expert if members[0][0].spec.is_stacked else 1
        held = [(round_up(p.numel() // ranks), its) for p, its in members]
        elements = sum(size for size, _ in held)
        types = [(n, state_types(its.rule, optimizer.bf16_states)) for n, its in held if its]
        states = [size * sum(dtype.itemsize for dtype in each.values()) for size, each in types]
        owner = re.sub(r"^blocks\.", "", members[0][0].spec.name).partition(".")[0]
        whole = [(p, its.rule) for p, its in members if its and its.rule.needs_whole_matrices]
        size = BucketSize(
            elements, sum(states) / elements if states else None, members[0][0].spec.trained_over,
            block is not None, sum(p.numel() for p, _ in whole) // ranks,
            max((x.size for p, rule in whole for x in rule._matrices(p.spec)), default=0),
        )  # fmt: skip
        sizes[owner] = (*sizes.get(owner, ()), size)
    return sizes


def parameter_count(architecture: Architecture, recipe: Recipe = NO_RECIPE) -> int:
    """With no padding, and a tied embedding counted once."""
    return sum(math.prod(p.spec.global_shape) for p in parameters_of(outline(architecture, recipe)))


def parameters_in_use(architecture: Architecture, recipe: Recipe) -> tuple[int, int]:
    """Without multi-token prediction: all of them, and those that act on one token."""
    model, total, active = outline(architecture, recipe), 0, 0
    ahead = tuple(f"blocks.{n}." for n in range(architecture.num_layers, architecture.num_blocks))
    for spec in (p.spec for p in parameters_of(model) if not p.spec.name.startswith(ahead)):
        total += (size := math.prod(spec.global_shape))
        active += (
            size // architecture.num_experts * architecture.moe_router_topk
            if spec.is_stacked
            else size
        )
    return total, active


@lru_cache(maxsize=64)
def block_costs(
    architecture: Architecture,
    recipe: Recipe,
    options: ModelOptions,
    groups: Groups,
    shape: tuple[int, int],
    documents: bool = False,
    dtype: torch.dtype = torch.float32,
) -> Sequence[BlockCost]:
    """Of each layer, for a microbatch of this shape. One block of each kind is run."""
    firsts, costs = _firsts(architecture, recipe), {}
    model = GPTModel(architecture, options, groups, NO_LAYERS, recipe)
    for number in set(firsts):
        try:
            costs[number] = _cost(model, number, shape, documents, dtype)
        except Exception as error:
            if not recipe.runs_in_blocks:
                raise
            _say_once(f"a usual block stands in for the recipe's in estimates: {first_line(error)}")
            usual = block_costs(architecture, NO_RECIPE, options, groups, shape, documents, dtype)
            costs[number] = usual[number]
    return [costs[number] for number in firsts]


_say_once = lru_cache(log.warning)


@lru_cache(maxsize=4)
def _firsts(architecture: Architecture, recipe: Recipe) -> list[int]:
    built_like = first_of_each_kind(outline(architecture, recipe).layers)
    kinds = [(built_like[n], architecture.window_of(n)) for n in range(architecture.num_blocks)]
    return [kinds.index(kind) for kind in kinds]


def _cost(
    model: GPTModel, number: int, shape: tuple[int, int], documents: bool, dtype: torch.dtype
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
        inputs = model.inputs_for(number, model.inputs_of(batch))
        rest, compiled = (inputs, ids[0, 0], model.recipe.after_block), model.options.compile
        return block_cost(lambda x: run_block(block, x, *rest)[0], x, compiled, inputs.window)
