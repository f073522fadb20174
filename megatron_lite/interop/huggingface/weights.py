"""Reading our unsharded tensors, one at a time, out of a Hugging Face model's files."""

from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from megatron_lite.interop.huggingface.source import HubModel
from megatron_lite.interop.huggingface.tensor_names import OUTPUT_LAYER
from megatron_lite.messages import UserError, log
from megatron_lite.parallel.parameters import tensors_of
from megatron_lite.parallel.pieces import Piece, WeightSource

_FLOAT_DTYPES = ("F64", "F32", "F16", "BF16")  # as safetensors names them


class _StoredTensor(NamedTuple):
    """Where a tensor lies: an open safetensors file, and its key there."""

    file: safe_open
    key: str


class HubWeights(WeightSource):
    """The weights of a Hugging Face model, under our names and in our layout."""

    def __init__(self, source: HubModel, model: nn.Module) -> None:
        """Check that the files hold each of the model's tensors, before any is read.

        They need not hold its blocks of multi-token prediction (MTP). `names` then lacks those.
        """
        self._model_name = source.name
        self._naming = source.family.tensors
        self._architecture = source.architecture
        self._stored = _stored_tensors(source)

        stored_blocks = self._count_stored_blocks()
        self.names = {}
        for name, tensor in tensors_of(model).items():
            if not name.startswith("blocks.") or int(name.split(".")[1]) < stored_blocks:
                self.names[name] = tuple(tensor.shape)
        for name, shape in self.names.items():
            parts = self._naming.shapes_of(name, shape, self._architecture.qkv_sizes)
            for part, part_shape in parts.items():
                self._require_tensor(part, part_shape)

        mtp_blocks = stored_blocks - self._architecture.num_layers
        if mtp_blocks and f"blocks.{stored_blocks - 1}.join.weight" not in self.names:
            log.warning(
                "weights of %s for multi-token prediction are not read; --mtp-num-layers %d "
                "trains them all",
                source.name,
                mtp_blocks,
            )
        self._refuse_if_stored(f"blocks.{stored_blocks}.attention.output.weight")
        if not self._architecture.add_qkv_bias:
            self._refuse_if_stored("blocks.0.attention.qkv.bias")

    def unsharded(self, piece: Piece, expert: int | None) -> Tensor:
        name = piece.name
        if self.names[name] != piece.global_shape:
            raise UserError(
                f"--init-from-hf {self._model_name} has {name} in another size than the recipe's "
                f"{piece.global_shape}; give that tensor another name, to start it from the seed"
            )
        stored = [self._stored[part] for part in self._naming.names_of(name, expert)]
        parts = [file.get_tensor(key) for file, key in stored]
        tensor = torch.cat(parts) if len(parts) > 1 else parts[0]  # `cat` would copy a lone part
        if self._naming.is_transposed(name, tensor.dim()):
            return tensor.T
        return tensor

    def _count_stored_blocks(self) -> int:
        """The number of layers, plus the MTP blocks that the files hold after them."""
        blocks = self._architecture.num_layers
        if "mtp.join" not in self._naming.modules:
            return blocks
        while self._is_stored(f"blocks.{blocks}.join.weight"):
            blocks += 1
        return blocks

    def _is_stored(self, our_name: str) -> bool:
        return self._naming.names_of(our_name)[0] in self._stored

    def _require_tensor(self, name: str, shape: list[int]) -> None:
        """Refuse files that lack this Hugging Face tensor, or have another shape or no floats."""
        if name not in self._stored:
            raise UserError(
                f"--init-from-hf {self._model_name} lacks the tensor {name}; fetch the model again"
            )
        file, key = self._stored[name]
        found = file.get_slice(key)
        if found.get_shape() != shape or found.get_dtype() not in _FLOAT_DTYPES:
            raise UserError(
                f"--init-from-hf {self._model_name}: {name} is {found.get_dtype()} "
                f"{found.get_shape()}, but config.json calls for floats of shape {shape}; give an "
                "unquantised model whose files belong together"
            )

    def _refuse_if_stored(self, our_name: str) -> None:
        """Refuse files that hold a tensor which the configured model would silently ignore."""
        if self._is_stored(our_name):
            raise UserError(
                f"--init-from-hf {self._model_name} has the tensor "
                f"{self._naming.names_of(our_name)[0]}, for which config.json has no place; give a "
                "model whose files belong together"
            )


def _stored_tensors(source: HubModel) -> dict[str, _StoredTensor]:
    """Open a model's files, and find each tensor under every name that its key may stand for."""
    naming = source.family.tensors
    stored = {}
    for path in source.weight_files():
        try:
            file = safe_open(path, "pt")
        except (SafetensorError, OSError) as error:
            raise UserError(
                f"{path} is not a whole safetensors file ({error}); fetch it again"
            ) from None
        for key in file.keys():  # noqa: SIM118
            for name in naming.possible_names(key):
                stored[name] = _StoredTensor(file, key)

    # Tied embeddings may have been saved under the output layer's name alone.
    head = f"{OUTPUT_LAYER}.weight"
    if head in stored and not source.architecture.untie_embeddings_and_output_weights:
        [embeddings] = naming.names_of("word_embeddings.weight")
        stored.setdefault(embeddings, stored[head])
    return stored
