"""The memory and FLOPs of each of a model's blocks, found by tracing one block of each kind.

The blocks are those that training builds, so a recipe's parts count too.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import TypeVar, cast

import torch
from torch import Tensor, nn

from megatron_lite.config.model import ModelSpec
from megatron_lite.config.model_options import ModelOptions
from megatron_lite.kernels import compiler
from megatron_lite.kernels.document_mask import Mask
from megatron_lite.messages import first_line, log
from megatron_lite.model.block import run_block
from megatron_lite.model.forward_pass import ForwardPass
from megatron_lite.model.gpt import NO_LAYERS, GPTModel
from megatron_lite.model.microbatch import Microbatch
from megatron_lite.model.recipe import Recipe
from megatron_lite.parallel.groups import Groups
from megatron_lite.parallel.parameters import Parameter, dtype_of, tensors_of
from megatron_lite.planning.sample import sample_of
from megatron_lite.planning.trace import BlockCost, block_cost, forward_flops
from megatron_lite.torch_internals import tensors_without_memory

# A block with at most so many weights, on at most so many tokens, is run to count its FLOPs.
MOST_WEIGHTS_RUN = 2**21
MOST_TOKENS_RUN = 2**10

_ATTRIBUTES_OF_EVERY_MODULE = frozenset(vars(nn.Module()))

Figure = TypeVar("Figure")


@dataclass(frozen=True, kw_only=True)
class TraceSetup:
    """The microbatch on which a block is traced, and whether the block counts as compiled."""

    seq_length: int
    micro_batch_size: int = 1
    masks_documents: bool = False  # attention stays within each document
    dtype: torch.dtype = torch.float32
    is_compiled: bool = False


@lru_cache(maxsize=64)
def block_costs(
    spec: ModelSpec, recipe: Recipe, options: ModelOptions, groups: Groups, setup: TraceSetup
) -> list[BlockCost]:
    """Return the cost of each block, MTP modules included, for one microbatch on one rank."""
    return _measure_blocks(spec, recipe, options, groups, partial(_trace_block, setup=setup))


def block_flops(
    spec: ModelSpec, recipe: Recipe, options: ModelOptions, seq_length: int
) -> list[int]:
    """Return the FLOPs of each block's forward pass on one sequence, MTP modules included.

    Small blocks of an eager run are really run, since tensors with no memory import torch's
    compiler, which takes as long as the rest of such a run's start.
    """
    is_really_run = not compiler.is_enabled() and _is_quick_to_run(spec, recipe, seq_length)
    setup = TraceSetup(seq_length=seq_length)

    def count(model: GPTModel, number: int) -> int:
        with torch.device("meta"):
            block = model.make_layer(number)
        with contextlib.nullcontext() if is_really_run else tensors_without_memory():
            forward, activations = _pass_on_zeros(model, block, number, setup)
            return forward_flops(forward, activations, model.layer_spec(number).window)

    return _measure_blocks(spec, recipe, options, Groups(), count)


def _measure_blocks(
    spec: ModelSpec,
    recipe: Recipe,
    options: ModelOptions,
    groups: Groups,
    measure: Callable[[GPTModel, int], Figure],
) -> list[Figure]:
    """Return `measure(model, number)` for each block, by calling it for one block of each kind."""
    representatives = _representatives(spec, recipe)
    model = GPTModel(spec, options, groups, NO_LAYERS, recipe)
    figures = {}
    for number in sorted(set(representatives)):
        try:
            figures[number] = measure(model, number)
        except Exception as error:
            # A recipe's layer may read its tensors' values, which a trace does not have.
            if not recipe.runs_in_blocks:
                raise
            log.warning(
                "a usual block stands in for the recipe's in estimates: %s", first_line(error)
            )
            figures[number] = measure(GPTModel(spec, options, groups, NO_LAYERS), number)
    return [figures[number] for number in representatives]


def _is_quick_to_run(spec: ModelSpec, recipe: Recipe, seq_length: int) -> bool:
    """Whether all blocks are small and our own. A recipe's might fail on zeros."""
    if recipe.runs_in_blocks or seq_length > MOST_TOKENS_RUN:
        return False
    blocks = sample_of(spec, recipe).model.blocks.values()
    weights = [sum(parameter.numel() for parameter in block.parameters()) for block in blocks]
    return max(weights) <= MOST_WEIGHTS_RUN


@lru_cache(maxsize=4)
def _representatives(spec: ModelSpec, recipe: Recipe) -> list[int]:
    """For each block, find the first with the same modules and window, and so the same cost."""
    model, stand_ins = sample_of(spec, recipe)
    built_like = first_of_each_kind(model.layers)
    kinds = [(built_like[number], model.layer_spec(number).window) for number in stand_ins]
    return [kinds.index(kind) for kind in kinds]


def _trace_block(model: GPTModel, number: int, setup: TraceSetup) -> BlockCost:
    """Build one of the model's blocks, and trace it on tensors that have no memory."""
    device = model.groups.device
    mask = None
    if setup.masks_documents:
        documents = torch.zeros(setup.micro_batch_size, setup.seq_length, dtype=torch.int32)
        mask = Mask.of(documents, device)
    with torch.device("meta"):
        block = model.make_layer(number)

    # A GPU is traced on the meta device. A CPU needs fake tensors, which reach its own kernels.
    with tensors_without_memory() if device.type == "cpu" else contextlib.nullcontext():
        forward, activations = _pass_on_zeros(model, block, number, setup, mask)
        return block_cost(forward, activations, setup.is_compiled, model.layer_spec(number).window)


def _pass_on_zeros(
    model: GPTModel, block: nn.Module, number: int, setup: TraceSetup, mask: Mask | None = None
) -> tuple[Callable[[Tensor], Tensor], Tensor]:
    """Give a block tensors on the model's device. Returns its forward pass, and an input."""
    device = model.groups.device
    _replace_tensors(block, setup.dtype, device)
    ids = torch.zeros(setup.seq_length, setup.micro_batch_size, dtype=torch.int32, device=device)
    batch = Microbatch(
        tokens=ids, positions=ids, labels=ids, token_weights=ids, mask=mask, sample_keys=ids[0]
    )
    zeros = partial(torch.zeros, dtype=setup.dtype, device=device)
    links = [link for link in model.links if link.receiver == number]
    received = {link.origin.name: zeros(model.link_shape(batch, link)) for link in links}
    inputs = ForwardPass(model, batch).block_inputs(number, {}, received=received)
    inputs = inputs._replace(layer_key=ids[0, 0])  # the model has keys only for its own blocks

    def forward(x: Tensor) -> Tensor:
        output, _, _ = run_block(block, x, inputs, model.recipe.after_block)
        return output

    return forward, zeros(model.activation_shape(batch, number))


def _replace_tensors(block: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    """Give a block buffers and weights of zeros, and fp32 gradients, as a parameter store would."""
    for module in block.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.zeros(buffer.shape, dtype=buffer.dtype, device=device))
        for name, old in list(module.named_parameters(recurse=False)):
            values = torch.zeros(old.shape, dtype=dtype_of(old, dtype), device=device)
            new = cast(Parameter, nn.Parameter(values))
            new.main_grad = torch.empty(old.shape, device=device)
            setattr(module, name, new)


def first_of_each_kind(layers: dict[int, nn.Module]) -> dict[int, int]:
    """Map each layer's number to that of the first layer with the same modules and attributes."""
    first_by_kind: dict[str, int] = {}
    firsts = {}
    for number, layer in layers.items():
        kind = repr(attributes_of(layer))
        firsts[number] = first_by_kind.setdefault(kind, number)
    return firsts


def attributes_of(layer: nn.Module) -> dict[str, str]:
    """Describe a layer's tensor shapes, module types and attributes as text, by dotted name."""
    attributes = {}
    for name, tensor in tensors_of(layer).items():
        attributes[name] = f"{tensor.shape} {tensor.requires_grad}"
    for prefix, module in layer.named_modules():
        for name, value in vars(module).items():
            if name not in _ATTRIBUTES_OF_EVERY_MODULE:
                attributes[f"{prefix}.{name}".lstrip(".")] = repr(value)
        attributes[prefix] = repr(type(module))
    return attributes
