"""Reading our unsharded tensors, one at a time, out of a Hugging Face model's files."""

import torch
from torch import Tensor, nn

from megatron_lite.interop.huggingface import diagnosis
from megatron_lite.interop.huggingface.source import HubModel
from megatron_lite.interop.huggingface.tensor_names import OUTPUT_LAYER
from megatron_lite.interop.huggingface.weight_files import StoredTensor
from megatron_lite.messages import UserError, log
from megatron_lite.parallel.parameters import tensors_of
from megatron_lite.parallel.pieces import Piece, WeightSource

_HEAD = f"{OUTPUT_LAYER}.weight"
# The dtypes that are read, as safetensors names them.
_FLOAT_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
}


class HubWeights(WeightSource):
    """The weights of a Hugging Face model, under our names and in our layout."""

    def __init__(self, source: HubModel, model: nn.Module) -> None:
        """Check that the files hold each of the model's tensors, before any is read.

        They need not hold its blocks of multi-token prediction (MTP). `names` then lacks those.
        """
        self._source = source
        self._naming = source.family.tensors
        self._architecture = source.architecture
        self._stored = _stored_tensors(source)

        stored_blocks = self._count_stored_blocks()
        self.names = {}
        for name, tensor in tensors_of(model).items():
            if not name.startswith("blocks.") or int(name.split(".")[1]) < stored_blocks:
                self.names[name] = tuple(tensor.shape)
        for name, shape in self.names.items():
            for part, part_shape in self._stored_shapes(name, shape).items():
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
        self._refuse_adapter()

    def unsharded(self, piece: Piece, expert: int | None) -> Tensor:
        name = piece.name
        if self.names[name] != piece.global_shape:
            raise self._source.refusal(
                f"has {name} in another size than the recipe's {piece.global_shape}; give that "
                "tensor another name, to start it from the seed"
            )
        fused = self._fused_name(name)
        if fused:
            return _as_tensor(self._stored[fused])[expert]
        parts = [_as_tensor(self._stored[part]) for part in self._naming.names_of(name, expert)]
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

    def _fused_name(self, our_name: str) -> str | None:
        """The name under which a layer's experts are stored as one tensor, if they are."""
        name = self._naming.fused_name_of(our_name)
        return name if name in self._stored else None

    def _stored_shapes(self, our_name: str, shape: tuple[int, ...]) -> dict[str, list[int]]:
        """The shapes, by name, of the stored tensors that must make up one of ours."""
        fused = self._fused_name(our_name)
        if fused:
            return {fused: list(shape)}
        return self._naming.shapes_of(our_name, shape, self._architecture.qkv_sizes)

    def _require_tensor(self, name: str, shape: list[int]) -> None:
        """Refuse files that lack this Hugging Face tensor, or have another shape or no floats."""
        found = self._stored.get(name)
        if found and found.shape == shape and found.dtype in _FLOAT_DTYPES:
            return
        known_cause = diagnosis.why_unlike_config(self._source.config, self._stored)
        if known_cause:
            raise self._source.refusal(known_cause)
        if found:
            raise UserError(
                f"--init-from-hf {self._source.name}: {name} is {found.dtype} {found.shape}, but "
                f"config.json calls for floats of shape {shape}; give an unquantised model whose "
                "files belong together"
            )
        if name == _HEAD:
            raise self._source.refusal(diagnosis.why_no_output_layer(self._source.config))
        raise self._source.refusal(f"lacks the tensor {name}; fetch the model again")

    def _refuse_if_stored(self, our_name: str) -> None:
        """Refuse files that hold a tensor which the configured model would silently ignore."""
        if self._is_stored(our_name):
            raise self._source.refusal(
                f"has the tensor {self._naming.names_of(our_name)[0]}, for which config.json has "
                "no place; give a model whose files belong together"
            )

    def _refuse_adapter(self) -> None:
        """Refuse an adapter among the weights, and report one that lies beside them."""
        cause = diagnosis.why_adapted(self._stored)
        if cause:
            raise self._source.refusal(cause)
        if (self._source.folder.path / diagnosis.ADAPTER_CONFIG).exists():
            log.warning(
                "the adapter beside the weights of %s is not read; unless they include it, %s",
                self._source.name,
                diagnosis.MERGE_ADAPTER,
            )


def _stored_tensors(source: HubModel) -> dict[str, StoredTensor]:
    """A model's tensors, with tied embeddings that were saved only as the output layer."""
    stored = source.stored_tensors()
    if _HEAD in stored and not source.architecture.untie_embeddings_and_output_weights:
        [embeddings] = source.family.tensors.names_of("word_embeddings.weight")
        stored.setdefault(embeddings, stored[_HEAD])
    return stored


def _as_tensor(stored: StoredTensor) -> Tensor:
    """A view of a stored tensor of floats, whose bytes are read as they are used."""
    dtype = _FLOAT_DTYPES[stored.dtype]
    content = torch.frombuffer(stored.content, dtype=torch.uint8)
    if content.data_ptr() % dtype.itemsize:  # torch's old format aligns nothing
        content = content.clone()
    values = content.view(dtype)
    if stored.strides is None:
        return values.view(stored.shape)
    return values.as_strided(stored.shape, stored.strides)
