"""Reading our global tensors, one at a time, out of a Hugging Face model's files."""

from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from megatron_lite.interop.huggingface.source import HubModel
from megatron_lite.messages import UserError, log
from megatron_lite.parallel.parameters import tensors_of
from megatron_lite.parallel.pieces import Piece, WeightSource

FLOATS = ("F64", "F32", "F16", "BF16")


class HubWeights(WeightSource):
    def __init__(self, source: HubModel, model: nn.Module) -> None:
        """Checks that the files hold each of the model's parameters, before any is read.

        They need not hold its modules of multi-token prediction, which `names` then leaves out.
        """
        self._name, self._family = source.name, source.family
        self._places: dict[str, tuple[Any, str]] = {}  # their name: a file, and its key there
        for path in source.weight_files():
            try:
                file = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise UserError(
                    f"{path} is not a whole safetensors file ({error}); fetch it again"
                ) from None
            for key in file.keys():  # noqa: SIM118
                self._places |= dict.fromkeys(self._family.readings(key), (file, key))
        architecture = source.architecture
        if not architecture.untie_embeddings_and_output_weights:  # either name may have been saved
            table = self._family.names("word_embeddings.weight")[0]
            if head := self._places.get("lm_head.weight"):
                self._places.setdefault(table, head)
        first_absent = architecture.num_layers
        while f"model.layers.{first_absent}.eh_proj.weight" in self._places:
            first_absent += 1
        self.names = {
            name: tuple(tensor.shape)
            for name, tensor in tensors_of(model).items()
            if not name.startswith("blocks.") or int(name.split(".")[1]) < first_absent
        }
        for name, shape in self.names.items():
            for key, wanted in self._family.shapes(name, shape, architecture).items():
                self._check(key, wanted)
        has_mtp = first_absent > architecture.num_layers
        if has_mtp and f"blocks.{first_absent - 1}.join.weight" not in self.names:
            log.warning(
                "weights of %s for multi-token prediction are not read; --mtp-num-layers %d "
                "trains them all", source.name, first_absent - architecture.num_layers,
            )  # fmt: skip
        unexpected = [f"blocks.{first_absent}.attention.output.weight"]
        if not architecture.add_qkv_bias:
            unexpected.append("blocks.0.attention.qkv.bias")
        for name in unexpected:
            if (key := self._family.names(name)[0]) in self._places:
                raise UserError(
                    f"--init-from-hf {source.name} has the tensor {key}, for which config.json "
                    "has no place; give a model whose files belong together"
                )

    def unsharded(self, piece: Piece, expert: int | None) -> Tensor:
        if self.names[name := piece.name] != piece.global_shape:
            raise UserError(
                f"--init-from-hf {self._name} has {name} in another size than the recipe's "
                f"{piece.global_shape}; give that tensor another name, to start it from the seed"
            )
        places = [self._places[key] for key in self._family.names(name, expert)]
        parts = [file.get_tensor(key) for file, key in places]
        whole = torch.cat(parts) if len(parts) > 1 else parts[0]
        return whole.T if self._family.is_transposed(name, whole.dim()) else whole

    def _check(self, key: str, wanted: list[int]) -> None:
        if key not in self._places:
            raise UserError(
                f"--init-from-hf {self._name} lacks the tensor {key}; fetch the model again"
            )
        file, stored = self._places[key]
        found = file.get_slice(stored)
        if found.get_shape() != wanted or found.get_dtype() not in FLOATS:
            raise UserError(
                f"--init-from-hf {self._name}: {key} is {found.get_dtype()} {found.get_shape()}, "
                f"but config.json calls for floats of shape {wanted}; give an unquantised model "
                "whose files belong together"
            )
