"""Changing a model's weights so that a class with other conventions computes the same function.

transformers' classes fix whether a norm stores its scale or that minus 1, and which dimensions RoPE
pairs. They have no multipliers for muP, and most have no choice of the softmax scale, so each of
those factors is folded into the weights of a linear step beside it.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_lite.arguments.flags.model import Architecture


@dataclass(frozen=True)
class Conversion:
    """The way from a trained model's tensors to those of its export. Both have our names."""

    trained: Architecture
    exported: Architecture  # which has no multipliers

    def source_of(self, name: str) -> str:
        """The trained tensor that an exported one is made from."""
        if name == "output_layer.weight" and not self.trained.untie_embeddings_and_output_weights:
            return "word_embeddings.weight"
        return name

    def may_be_zeros(self, name: str) -> bool:
        """Whether the trained model may lack this tensor, of a part that adds nothing when zero."""
        has_shared_expert = self.trained.moe_shared_expert_intermediate_size > 0
        return name.endswith("bias") or (".mlp.shared" in name and not has_shared_expert)

    def apply(self, name: str, tensor: Tensor) -> None:
        """Turn the values of `source_of(name)`, in place, into those of the exported tensor."""
        factor = self._factor(name)
        if factor != 1:
            tensor *= factor
        # A zero-centred norm stores its scale - 1. That of a recurrent layer's output never does.
        if name.endswith("norm.weight") and not name.endswith(".output_norm.weight"):
            stored_offset = int(self.trained.apply_layernorm_1p)
            exported_offset = int(self.exported.apply_layernorm_1p)
            tensor += stored_offset * factor - exported_offset
        # RoPE is linear, so a factor on the queries is one on the scores. A norm would undo it.
        if ".qkv." in name and not self.trained.qk_layernorm:
            query_rows, _, _ = self.trained.qkv_sizes
            tensor[:query_rows] *= self._query_factor
        if self.trained.rotary_interleaved:
            for rows in self._rows_of_heads(name, tensor):
                _deinterleave(rows, self.trained)

    def _rows_of_heads(self, name: str, tensor: Tensor) -> list[Tensor]:
        """Views of a tensor's rows that follow the dimensions of the query or key heads."""
        module = name.split(".")[-2]
        if module in ("query_norm", "key_norm"):
            return [tensor]
        if module == "qkv":
            queries, *_, keys, _ = tensor.split(list(self.trained.qkv_sections))
            return [queries, keys]
        return []

    def _factor(self, name: str) -> float:
        """The factor that is folded into the whole of a tensor."""
        module = name.split(".")[-2]
        embedding_multiplier = self.trained.mup_embedding_mult
        output_multiplier = self.trained.mup_output_mult
        if module in ("word_embeddings", "position_embeddings"):
            return embedding_multiplier
        if module == "query_norm":
            return self._query_factor
        if module == "output_layer":
            return output_multiplier
        if module == "final_norm" and not self.exported.untie_embeddings_and_output_weights:
            # The output layer is the table of embeddings, which has their multiplier in it.
            return output_multiplier / embedding_multiplier
        return 1.0

    @property
    def _query_factor(self) -> float:
        """The trained model's softmax scale over the export's, or 1 if only rounding parts them."""
        ratio = _softmax_scale(self.trained) / _softmax_scale(self.exported)
        return 1.0 if math.isclose(ratio, 1, rel_tol=1e-6) else ratio


def _softmax_scale(architecture: Architecture) -> float:
    return architecture.softmax_scale or architecture.kv_channels**-0.5


def _deinterleave(rows: Tensor, architecture: Architecture) -> None:
    """Reorder each head's rotated rows in place: the even ones first, and then the odd.

    RoPE then rotates dimension i with i + d/2, as transformers does, and not with its neighbour.
    """
    head_size = architecture.kv_channels
    heads = rows.unflatten(0, (-1, head_size))
    rotated = heads[:, : int(head_size * architecture.rotary_percent)]
    rotated.copy_(torch.cat([rotated[:, ::2], rotated[:, 1::2]], 1))
