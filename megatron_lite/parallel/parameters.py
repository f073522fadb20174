"""Parameters that carry a `ParameterSpec`, and so know their place in the global model."""

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from megatron_lite.config.optimizer import ParameterGroup, ParameterOptions
from megatron_lite.messages import require
from megatron_lite.parallel.pieces import Piece, pieces_of
from megatron_lite.parallel.specs import ParameterSpec, replicated

TABLES = ("word_embeddings.weight", "output_layer.weight")  # the weights with a row for each token

# Fills a global tensor in place, as the functions of `torch.nn.init` do.
Initialiser = Callable[[Tensor], object]


class Parameter(nn.Parameter):
    """The type of an `nn.Parameter` with our attributes, for annotations only.

    None is ever made: the compiler would treat a real subclass as a new kind of tensor.
    """

    spec: ParameterSpec
    main_grad: Tensor | None  # its fp32 gradient in a bucket; None if frozen; empty with no store
    drawn: int  # the checksum of its initial values, to tell whether a constructor changed them
    init: Initialiser | None  # gives its initial values, in place of the spec's distribution
    gradient_hook: RemovableHandle  # of the latest store that has trained it, if any has


def sharded_parameter(
    spec: ParameterSpec, *, mean: float = 0.0, std: float = 0.0, init: Initialiser | None = None
) -> Parameter:
    """Make the parameter that holds this rank's shard of a global tensor drawn from N(mean, std).

    With `init`, that function fills the global tensor instead. On the meta device this only notes
    the distribution. Elsewhere the tensor is drawn at once, by torch's own generator.
    """
    require(hasattr(std, "__float__") and 0 <= std < math.inf, "std", std, "a number from 0 up")
    parameter = cast(Parameter, nn.Parameter(torch.zeros(spec.local_shape)))
    parameter.spec = replace(spec, distribution=(mean, std))
    parameter.main_grad = torch.empty(0)
    parameter.init = init
    if not parameter.is_meta:
        values = torch.empty(spec.global_shape).normal_(mean, std)
        if init is not None:
            init(values)
        for piece in pieces_of(spec, parameter.data.view(-1)):
            piece.tensor.copy_(values[piece.box.index()])
        parameter.drawn = checksum(parameter)
    return parameter


def dtype_of(parameter: Tensor, usual: torch.dtype) -> torch.dtype:
    """Return the type in which a model of the `usual` type holds one of its parameters."""
    if cast(Parameter, parameter).spec.keeps_fp32:
        return torch.float32
    return usual


def checksum(tensor: Tensor) -> int:
    """Return the CRC-32 of a tensor's bytes."""
    return zlib.crc32(tensor.data.reshape(-1).view(torch.uint8).cpu().numpy().data)


def parameters_of(module: nn.Module) -> list[Parameter]:
    """Return a module's parameters, typed as ours."""
    return cast(list[Parameter], list(module.parameters()))


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """Return a module's parameters and buffers, by name."""
    return dict([*module.named_parameters(), *module.named_buffers()])


def weights_of(model: nn.Module) -> Iterator[Piece]:
    """Yield the parameters and buffers of a model that has no store, as pieces."""
    for parameter in parameters_of(model):
        yield from pieces_of(parameter.spec, parameter.data.view(-1))
    for name, buffer in model.named_buffers():
        yield Piece.unsharded(name, buffer)


def name_parameters(module: nn.Module, sequence_parallel: bool = False) -> None:
    """Write each parameter's name and role into its spec, once the model is built.

    A plain `nn.Parameter` gets the spec of one that is replicated on every tensor rank.
    """
    for name, parameter in module.named_parameters():
        spec = getattr(parameter, "spec", None)
        if spec is None:
            spec = replicated(tuple(parameter.shape), summed=sequence_parallel)
        role = spec.role
        if not role:
            role = "matrix" if parameter.dim() > 1 else "vector"
        cast(Parameter, parameter).spec = replace(spec, name=name, role=role)


def options_of(
    spec: ParameterSpec, groups: Sequence[ParameterGroup], usual_rule: Any
) -> ParameterOptions | None:
    """Return a parameter's update rule, learning rate scale and weight decay, or None if frozen.

    Where parameter groups overlap, their scales multiply, and the last rule and decay hold.
    `usual_rule` is the `UpdateRule` of parameters for which no group names one, or None.
    """
    options = ParameterOptions(
        rule=usual_rule.rule_for(spec) if usual_rule else None,
        lr_scale=1.0,
        weight_decay=0.0 if spec.role == "vector" else None,
        has_embedding_rate=spec.role == "embedding",
    )
    for group in groups:
        if not group.has(spec.name, spec.role):
            continue
        if group.frozen:
            return None
        options = replace(options, lr_scale=options.lr_scale * group.lr_scale)
        if group.rule is not None:
            options = replace(options, rule=group.rule)
        if group.decays_vectors:
            options = replace(options, weight_decay=None)
        if group.weight_decay is not None:
            options = replace(options, weight_decay=group.weight_decay)
    return options


def move_into(tensor: Tensor, memory: Tensor) -> None:
    """Make `memory` the storage of `tensor`, which keeps its identity, attributes and values."""
    if not tensor.is_meta:
        tensor.data = memory.copy_(tensor.data)
        return
    # Through `.data`, so that the views of one bucket do not share a version counter.
    materialized = memory.data
    if isinstance(tensor, nn.Parameter):
        materialized = nn.Parameter(materialized, tensor.requires_grad)
    vars(materialized).update(vars(tensor))
    torch.utils.swap_tensors(tensor, materialized)
