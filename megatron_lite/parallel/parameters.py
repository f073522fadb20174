"""Parameters that know their place in the global model, and pieces of them by global name."""

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from megatron_lite.config.optimizer import ParameterGroup, ParameterOptions
from megatron_lite.messages import require
from megatron_lite.parallel.specs import Box, ParameterSpec, replicated


class Parameter(nn.Parameter):
    """Only a type: the compiler would treat a real subclass as a new kind of tensor."""

    spec: ParameterSpec
    main_grad: Tensor | None  # its place in an fp32 bucket; None if frozen, and empty before that
    drawn: int  # the checksum of its first values, to tell whether a constructor changed them


TABLES = "word_embeddings.weight", "output_layer.weight"  # with a row for each token


@dataclass(frozen=True)
class Piece:
    """One box of a global tensor, and the memory on this rank that holds it."""

    name: str
    global_shape: tuple[int, ...]
    box: Box
    tensor: Tensor
    is_stacked: bool = False  # its first dimension counts experts

    @classmethod
    def whole(cls, name: str, tensor: Tensor) -> "Piece":
        return cls(name, tuple(tensor.shape), Box.whole(tensor.shape), tensor)


def sharded_parameter(spec: ParameterSpec, *, mean: float = 0.0, std: float = 0.0) -> Parameter:
    """Off the meta device, it is drawn from N(mean, std) at once, by torch's own generator."""
    require(hasattr(std, "__float__") and 0 <= std < math.inf, "std", std, "a number from 0 up")
    parameter = cast(Parameter, nn.Parameter(torch.zeros(spec.local_shape)))
    parameter.spec, parameter.main_grad = replace(spec, distribution=(mean, std)), torch.empty(0)
    if not parameter.is_meta:
        whole = torch.empty(spec.global_shape).normal_(mean, std)
        for piece in pieces_of(spec, parameter.data.view(-1)):
            piece.tensor.copy_(whole[piece.box.index()])
        parameter.drawn = checksum(parameter)
    return parameter


def checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.data.reshape(-1).view(torch.uint8).cpu().numpy().data)


def parameters_of(module: nn.Module) -> list[Parameter]:
    return cast(list[Parameter], list(module.parameters()))


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    return dict([*module.named_parameters(), *module.named_buffers()])


def name_parameters(module: nn.Module, sequence_parallel: bool = False) -> None:
    """A plain parameter gets the spec of one that is whole on every tensor rank."""
    parameter: Any
    for name, parameter in module.named_parameters():
        plain = replicated(tuple(parameter.shape), summed=sequence_parallel)
        spec = getattr(parameter, "spec", plain)
        role = spec.role or ("matrix" if parameter.dim() > 1 else "vector")
        parameter.spec = replace(spec, name=name, role=role)


def options_of(
    spec: ParameterSpec, groups: Sequence[ParameterGroup], usual_rule: Any
) -> ParameterOptions | None:
    """Where groups overlap, their rates multiply, and the last rule and decay hold."""
    rule, role = usual_rule and usual_rule.rule_for(spec), spec.role
    found = ParameterOptions(rule, 1.0, 0.0 if role == "vector" else None, role == "embedding")
    for group in (group for group in groups if group.has(spec.name, role)):
        if group.frozen:
            return None
        given = {key: getattr(group, key) for key in ("rule", "weight_decay")}
        given = {key: value for key, value in given.items() if value is not None}
        found = replace(found, lr_scale=found.lr_scale * group.lr_scale, **given)
    return found


def move_into(tensor: Tensor, memory: Tensor) -> None:
    """The same object then lives in `memory`, with its values if it had any."""
    if not tensor.is_meta:
        tensor.data = memory.copy_(tensor.data)
        return
    # Through `.data`, so that the views of one bucket do not share a version counter.
    new = memory.data
    if isinstance(tensor, nn.Parameter):
        new = nn.Parameter(new, tensor.requires_grad)
    vars(new).update(vars(tensor))
    torch.utils.swap_tensors(tensor, new)


def pieces_of(spec: ParameterSpec, flat: Tensor, first: int = 0) -> Iterator[Piece]:
    """`flat` holds some of a parameter's local elements, from number `first` on."""
    for offset, box in spec.pieces(first, first + len(flat)):
        view = flat[offset - first :][: box.size].view(box.shape)
        yield Piece(spec.name, spec.global_shape, box, view, spec.is_stacked)


def weights_of(model: nn.Module) -> Iterator[Piece]:
    """For a model that has no store."""
    for parameter in parameters_of(model):
        yield from pieces_of(parameter.spec, parameter.data.view(-1))
    yield from (Piece.whole(*each) for each in model.named_buffers())


class WeightSource:
    """A seed, a checkpoint or another library's files: it gives any box of its global tensors."""

    names: Any = ()  # of the tensors that it holds
    _last: tuple[Any, Tensor] | None = None

    def fill(self, piece: Piece) -> None:
        parts: Any = [(None, piece.tensor)]
        if piece.is_stacked:
            parts = enumerate(piece.tensor, piece.box.start[0])
        for expert, part in parts:
            if not self._last or self._last[0] != (piece.name, expert):
                self._last = None  # only one global tensor exists at a time
                self._last = (piece.name, expert), self.whole(piece, expert)
            part.copy_(self._last[1][piece.box.index()[piece.is_stacked :]])

    def whole(self, piece: Piece, expert: int | None) -> Tensor:
        """For a source that cannot read less than the tensor of `piece`, or one expert's."""
        raise NotImplementedError
