"""Our weights as the bytes of a Hugging Face `model.safetensors`, made one tensor at a time."""

from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor

from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.arguments.model_spec import model_spec
from megatron_lite.checkpoint.header import safetensors_header
from megatron_lite.interop.huggingface.configuration import exported_model
from megatron_lite.interop.huggingface.conversion import Conversion
from megatron_lite.interop.huggingface.family import Config, Family
from megatron_lite.interop.huggingface.layout import (
    TensorInfo,
    TensorLayout,
    describe_tensors,
    layouts_of,
)
from megatron_lite.messages import UserError
from megatron_lite.model.gpt import meta_model
from megatron_lite.model.recipe import NO_RECIPE
from megatron_lite.parallel.pieces import Piece, WeightSource
from megatron_lite.parallel.specs import Box


class ExportedWeights:
    """The safetensors file that holds a model's weights as an export's config.json has them."""

    def __init__(
        self, source: WeightSource, architecture: Architecture, config: Config, dtype: torch.dtype
    ) -> None:
        self._source = source
        self._dtype = dtype
        self._family, self.exported = exported_model(config)
        self._conversion = Conversion(architecture, self.exported)
        tensors = describe_tensors(meta_model(model_spec(self.exported), NO_RECIPE))
        tensors |= _absent_shared_experts(self.exported, self._family)
        # What stays fp32 comes first, so that each tensor is aligned.
        self._tensors = dict(sorted(tensors.items(), key=lambda item: not item[1].keeps_fp32))

    def buffers(self) -> Iterator[bytes | memoryview]:
        """Yield the file's bytes in order: the header, and then each tensor or expert."""
        yield self._header()
        names = [name for name, info in self._tensors.items() if 0 not in info.shape]
        pieces = self._source.reading_ahead(piece for name in names for piece in self._blank(name))
        for name in names:
            info = self._tensors[name]
            layout = self._layout(name)
            for piece in islice(pieces, len(_boxes_of(info))):
                self._fill(piece)
                tensor = piece.tensor.view(info.shape_of_one)
                self._conversion.apply(name, tensor)
                converted = tensor.to(self._dtype_of(name))
                _require_finite(name, converted)
                for part in layout.split(converted):
                    yield part.reshape(-1).view(torch.uint8).numpy().data

    def _dtype_of(self, name: str) -> torch.dtype:
        return torch.float32 if self._tensors[name].keeps_fp32 else self._dtype

    def _layout(self, name: str) -> TensorLayout:
        return layouts_of(name, self._tensors[name], self._family.tensors, self.exported)[0]

    def _header(self) -> bytes:
        """The safetensors header, with Hugging Face's names and shapes."""
        meta_tensors = {}
        for name in self._tensors:
            for key, shape in self._layout(name).shapes().items():
                meta_tensors[key] = torch.empty(shape, dtype=self._dtype_of(name), device="meta")
        return safetensors_header(meta_tensors)

    def _blank(self, name: str) -> Iterator[Piece]:
        """Yield fp32 zeros for a tensor, or for each of its experts, under the source's name."""
        info = self._tensors[name]
        source_name = self._conversion.source_of(name)
        for box in _boxes_of(info):
            yield Piece(source_name, info.shape, box, torch.zeros(box.shape), info.is_stacked)

    def _fill(self, piece: Piece) -> None:
        """Read a piece's values. A tensor that adds nothing may stay zeros."""
        if piece.name in self._source.names:
            self._source.fill(piece)
        elif not self._conversion.may_be_zeros(piece.name):
            raise UserError(f"the checkpoint lacks {piece.name}; give another --ckpt-step")


def _boxes_of(info: TensorInfo) -> list[Box]:
    """The box of a whole tensor, or that of each of its experts."""
    if not info.is_stacked:
        return [Box.unsharded(info.shape)]
    origin = (0,) * len(info.shape_of_one)
    return [Box((expert, *origin), (1, *info.shape_of_one)) for expert in range(info.shape[0])]


def _absent_shared_experts(model: Architecture, family: Family) -> dict[str, TensorInfo]:
    """The tensors that a family stores for shared experts of no width."""
    modules = family.tensors.modules
    if model.moe_shared_expert_intermediate_size or "mlp.shared.up" not in modules:
        return {}
    hidden = model.hidden_size
    tensors = {}
    for layer in filter(model.has_experts, range(model_spec(model).num_blocks)):
        mlp = f"blocks.{layer}.mlp" if layer < model.num_layers else f"blocks.{layer}.block.mlp"
        tensors[f"{mlp}.shared.up.weight"] = TensorInfo((0, hidden), sections=(0, 0))
        tensors[f"{mlp}.shared.down.weight"] = TensorInfo((hidden, 0))
        if "mlp.shared_gate" in modules:
            tensors[f"{mlp}.shared_gate.weight"] = TensorInfo((1, hidden))
    return tensors


def _require_finite(name: str, tensor: Tensor) -> None:
    if not all(bound.isfinite() for bound in tensor.aminmax()):
        raise UserError(
            f"{name} is not finite in {tensor.dtype}; give another --dtype or --ckpt-step"
        )
