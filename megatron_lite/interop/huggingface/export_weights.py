"""Our weights as the bytes of a Hugging Face `model.safetensors`, made one tensor at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.arguments.model_spec import model_spec
from megatron_lite.checkpoint.header import safetensors_header
from megatron_lite.interop.huggingface.configuration import from_config
from megatron_lite.interop.huggingface.conversion import Conversion
from megatron_lite.interop.huggingface.family import Config
from megatron_lite.messages import UserError
from megatron_lite.model.gpt import meta_model
from megatron_lite.model.recipe import NO_RECIPE
from megatron_lite.parallel.parameters import tensors_of
from megatron_lite.parallel.pieces import Piece, WeightSource
from megatron_lite.parallel.specs import Box

Shape = tuple[int, ...]


class ExportedWeights:
    """The safetensors file that holds a model's weights as an export's config.json describes them.

    Where Hugging Face splits one of our tensors by rows or by experts, the bytes of ours are those
    of theirs back to back. So only the header needs to know of the split.
    """

    def __init__(
        self, source: WeightSource, architecture: Architecture, config: Config, dtype: torch.dtype
    ) -> None:
        self._source = source
        self._trained = architecture
        self._family, self._exported = from_config(config)
        self._conversion = Conversion(architecture, self._exported)
        self._shapes = self._exported_shapes()
        # The routers' biases stay fp32, and come first so that each tensor is aligned.
        self._dtypes = {
            name: torch.float32 for name in self._shapes if name.endswith("expert_bias")
        }
        for name in self._shapes:
            self._dtypes.setdefault(name, dtype)

    def buffers(self) -> Iterator[bytes | memoryview]:
        """Yield the file's bytes in order: the header, and then each tensor or expert."""
        yield self._header()
        for name, dtype in self._dtypes.items():
            if 0 in self._shapes[name]:
                continue
            for tensor in self._read(name):
                converted = self._converted(name, tensor).to(dtype)
                _require_finite(name, converted)
                yield converted.contiguous().view(torch.uint8).numpy().data

    def _exported_shapes(self) -> dict[str, Shape]:
        """The shape of each tensor of the exported model, by our names."""
        exported = self._exported
        tensors = tensors_of(meta_model(model_spec(exported), NO_RECIPE))
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        if self._family.has("n_shared_experts"):  # even 0 of them are stored, with no width
            for layer in filter(exported.has_experts, range(exported.num_layers)):
                shared = f"blocks.{layer}.mlp.shared"
                shapes.setdefault(f"{shared}.up.weight", (0, exported.hidden_size))
                shapes.setdefault(f"{shared}.down.weight", (exported.hidden_size, 0))
        return shapes

    def _header(self) -> bytes:
        """The safetensors header, with Hugging Face's names and shapes."""
        meta_tensors = {}
        for name, dtype in self._dtypes.items():
            parts = self._family.tensors.shapes_of(
                name, self._shapes[name], self._trained.qkv_sizes
            )
            for key, shape in parts.items():
                meta_tensors[key] = torch.empty(shape, dtype=dtype, device="meta")
        return safetensors_header(meta_tensors)

    def _read(self, name: str) -> Iterator[Tensor]:
        """Yield a tensor in fp32, or each of its experts. A bias that our model lacks is zero."""
        shape = self._shapes[name]
        name = self._conversion.source_of(name)
        is_stacked = len(shape) == 3
        if is_stacked:
            boxes = [Box((expert, 0, 0), (1, *shape[1:])) for expert in range(shape[0])]
        else:
            boxes = [Box.unsharded(shape)]
        for box in boxes:
            piece = Piece(name, shape, box, torch.zeros(box.shape), is_stacked)
            if name in self._source.names:
                self._source.fill(piece)
            elif not name.endswith("bias"):
                raise UserError(f"the checkpoint lacks {name}; give another --ckpt-step")
            yield piece.tensor

    def _converted(self, name: str, tensor: Tensor) -> Tensor:
        """A tensor with the exported model's values, and laid out as its family stores it."""
        self._conversion.apply(name, tensor)
        if self._family.tensors.is_transposed(name, tensor.dim()):
            return tensor.T
        return tensor


def _require_finite(name: str, tensor: Tensor) -> None:
    if not all(bound.isfinite() for bound in tensor.aminmax()):
        raise UserError(
            f"{name} is not finite in {tensor.dtype}; give another --dtype or --ckpt-step"
        )
