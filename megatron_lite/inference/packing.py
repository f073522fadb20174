"""Lending a model's weights their fp16 copies, for the steps of generation on a CPU."""

import contextlib
from collections.abc import Iterator

import torch

from megatron_lite.allocation import host_memory
from megatron_lite.kernels.ordinary_linear import PACKED
from megatron_lite.kernels.packed_weight import PackedWeight
from megatron_lite.model.gpt import GPTModel
from megatron_lite.torch_internals import has_fbgemm

LEAST_TOKENS = 32  # to be generated, for the copies to be worth making


class Packing:
    """The copies for one call of generation. The model keeps them for the next call."""

    def __init__(self, model: GPTModel, most_tokens: int) -> None:
        weights = {
            name: weight
            for name, weight in model.named_parameters()
            if weight.is_cpu and weight.dtype == torch.float32 and weight.dim() == 2
        }
        kept: dict[str, PackedWeight] = vars(model).get("_packed_weights", {})
        if not kept:
            has_room = sum(weight.nbytes for weight in weights.values()) < host_memory()
            if not (has_fbgemm() and has_room and most_tokens >= LEAST_TOKENS):
                weights = {}

        copies = {name: kept.get(name) or PackedWeight() for name in weights}
        for copy in copies.values():
            copy.is_checked = False  # the user may have changed a weight since the last call
        vars(model)["_packed_weights"] = copies
        self._pairs = [(weights[name], copy) for name, copy in copies.items()]

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Have the linear layers read the copies, which nothing outside this context does."""
        try:
            for weight, copy in self._pairs:
                vars(weight)[PACKED] = copy
            yield
        finally:
            for weight, _ in self._pairs:
                vars(weight).pop(PACKED, None)
