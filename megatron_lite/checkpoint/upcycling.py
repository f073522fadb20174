"""Experts from a dense model's MLPs, by the rule of He et al., "Upcycling Large Language Models
into Mixture of Experts" (2024), which Megatron follows.

An MLP is cut into G slices, and expert e gets slice e mod G. Weights are scaled to make up for the
router's weights. With G = 1 and the usual softmax, the model computes what the dense one did.
"""

import torch
from torch import Tensor

from megatron_lite.config.model import ModelSpec, MoESpec
from megatron_lite.parallel.pieces import Piece, WeightSource


class Upcycled(WeightSource):
    def __init__(self, dense: WeightSource, new: WeightSource, model: ModelSpec) -> None:
        moe = model.moe
        assert moe
        self._dense, self._new, self._is_gated = dense, new, moe.expert.is_gated
        self._slices = slices = moe.dense.width // moe.expert.width
        layers = [n for n, x in enumerate(model.blocks) if isinstance(x.feed_forward, MoESpec)]
        mlps = tuple(f"blocks.{n}{inner}.mlp." for n in layers for inner in ("", ".block"))
        self.names = {
            name.replace(".mlp.", ".mlp.experts.") if name.startswith(mlps) else name
            for name in dense.names
        }
        self._routers = {
            name.replace("experts.up", "router") for name in self.names if "experts.up.w" in name
        }
        self.names |= self._routers
        copies = moe.experts / moe.router.top_k
        gain = slices * (copies if moe.router.pre_softmax else 1)
        self._scale = gain ** (
            1 / (2 + (self._is_gated or moe.expert.activation == "squared_relu"))
        )
        self._mlp: tuple[str, Tensor] | None = None

    def fill(self, piece: Piece) -> None:
        is_made = piece.is_stacked or piece.name in self._routers
        (super().fill if is_made else self._dense.fill)(piece)

    def unsharded(self, piece: Piece, expert: int | None) -> Tensor:
        slices, shape = self._slices, list(piece.global_shape[1:])
        if expert is None:  # a router gives the slices of one copy the same score
            drawn = self._new.unsharded(piece, None)
            return drawn[: len(drawn) // slices].repeat_interleave(slices, 0)
        name, axis = piece.name.replace("experts.", ""), int(".down." in piece.name)
        is_cut = axis < len(shape)  # all but the output's bias
        if is_cut:
            shape[axis] *= slices
        if not self._mlp or self._mlp[0] != name:
            self._mlp = name, torch.empty(shape)
            self._dense.fill(Piece.unsharded(*self._mlp))
        if not is_cut:
            return self._mlp[1]
        sections = 1 if axis else 1 + self._is_gated
        cut = self._mlp[1].unflatten(axis, (sections, slices, -1)).select(axis + 1, expert % slices)
        return cut.flatten(axis, axis + 1) * self._scale
