"""How the rows of one of our tensors lie in a Hugging Face model's tensors, and the way back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor, nn

from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.interop.huggingface.tensor_names import EXPERT, Part, TensorNames
from megatron_lite.parallel.parameters import parameters_of
from megatron_lite.parallel.specs import ParameterSpec

Shape = tuple[int, ...]


@dataclass(frozen=True)
class TensorInfo:
    """What import and export need to know of one of our unsharded tensors."""

    shape: Shape
    sections: Shape = ()  # the rows of each matrix that is fused in it
    is_stacked: bool = False  # its first dimension counts experts
    keeps_fp32: bool = False

    @property
    def shape_of_one(self) -> Shape:
        """Its shape, or that of one of its experts."""
        return self.shape[1:] if self.is_stacked else self.shape


def describe_tensors(model: nn.Module) -> dict[str, TensorInfo]:
    """Each parameter and buffer of a model that is built for one process, by name."""
    tensors = {}
    for parameter in parameters_of(model):
        spec = parameter.spec
        shape = tuple(parameter.shape)
        tensors[spec.name] = TensorInfo(shape, _sections_of(spec), spec.is_stacked, spec.keeps_fp32)
    for name, buffer in model.named_buffers():
        tensors[name] = TensorInfo(tuple(buffer.shape), keeps_fp32=True)
    return tensors


def _sections_of(spec: ParameterSpec) -> Shape:
    """The rows of each matrix that is fused in a parameter, or in one of its experts."""
    if not spec.is_stacked:
        return spec.sections
    return tuple(box.shape[1] for box in spec.boxes if box.start[0] == 0)  # a box for each


@dataclass(frozen=True)
class _Rows:
    """The consecutive rows of ours that one part holds."""

    name: str
    sections: Shape
    groups: int  # that the sections are interleaved by; 1 leaves them one after another
    is_transposed: bool

    def stored(self, rows: Tensor) -> Tensor:
        """From our order of these rows to the part's."""
        if self.groups > 1:
            sections = [x.unflatten(0, (self.groups, -1)) for x in rows.split(list(self.sections))]
            rows = torch.cat(sections, 1).flatten(0, 1)
        return rows.T if self.is_transposed else rows

    def restored(self, stored: Tensor) -> Tensor:
        """The inverse of `stored`."""
        rows = stored.T if self.is_transposed else stored
        if self.groups == 1:
            return rows
        sizes_in_group = [size // self.groups for size in self.sections]
        sections = rows.unflatten(0, (self.groups, -1)).split(sizes_in_group, 1)
        return torch.cat([section.flatten(0, 1) for section in sections])


class TensorLayout:
    """One way in which a family stores one of our tensors.

    `split` and `join` take one expert at a time, if the tensor has any.
    """

    def __init__(self, parts: Sequence[Part], info: TensorInfo, model: Architecture) -> None:
        self._info = info
        self.stacks_experts = info.is_stacked and EXPERT not in parts[0].name
        sections = iter(info.sections or info.shape_of_one[:1])
        if parts[0].is_even_share:
            sections = iter(_even_shares(info.shape_of_one[0], len(parts)))
        self._parts = []
        for part in parts:
            own = sections if len(parts) == 1 else islice(sections, part.sections)
            groups = getattr(model, part.interleaved_by) if part.interleaved_by else 1
            is_transposed = part.is_transposed and len(info.shape_of_one) == 2
            self._parts.append(_Rows(part.name, tuple(own), groups, is_transposed))

    def names(self, expert: int | None) -> list[str]:
        """The stored tensors that hold ours, or this expert of it."""
        return [part.name.replace(EXPERT, str(expert)) for part in self._parts]

    def shapes(self) -> dict[str, list[int]]:
        """The shape of each stored tensor, in the order in which `split` yields their values."""
        part_shapes = []
        for part in self._parts:
            shape = [sum(part.sections), *self._info.shape_of_one[1:]]
            if part.is_transposed:
                shape.reverse()
            if self.stacks_experts:
                shape.insert(0, self._info.shape[0])
            part_shapes.append(shape)

        experts = self._info.shape[0] if self._info.is_stacked else 1
        shapes: dict[str, list[int]] = {}
        for expert in range(experts):
            shapes.update(zip(self.names(expert), part_shapes, strict=True))
        return shapes

    def split(self, tensor: Tensor) -> list[Tensor]:
        """Cut our tensor into the stored ones."""
        pieces = tensor.split([sum(part.sections) for part in self._parts])
        return [part.stored(rows) for part, rows in zip(self._parts, pieces, strict=True)]

    def join(self, stored: Sequence[Tensor]) -> Tensor:
        """Make our tensor from the stored ones."""
        pieces = [part.restored(x) for part, x in zip(self._parts, stored, strict=True)]
        if len(pieces) == 1:  # `cat` would copy it
            return pieces[0]
        return torch.cat(pieces)


def _even_shares(rows: int, count: int) -> Shape:
    """So many shares of the rows, rounded up, with a last one that has what is left."""
    share = math.ceil(rows / count)
    return (*[share] * (count - 1), rows - share * (count - 1))


def layouts_of(
    name: str, info: TensorInfo, naming: TensorNames, model: Architecture
) -> list[TensorLayout]:
    """Each way in which a family stores one of a model's tensors. Export writes the first."""
    return [TensorLayout(parts, info, model) for parts in naming.forms_of(name, model)]
