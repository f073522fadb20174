"""Upcycling: starting the experts of an MoE model from the MLPs of a dense model.

The rule is Megatron's, from He et al., "Upcycling Large Language Models into Mixture of Experts"
(https://arxiv.org/abs/2410.07524).

An MLP is cut into G slices, where G is the granularity, and expert e gets slice e mod G. Weights
are scaled to make up for the router's weights. With G = 1 and the usual softmax, the model computes
what the dense one did.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from megatron_lite.config.model import ACTIVATION_TRAITS, ModelSpec, MoESpec
from megatron_lite.parallel.pieces import Piece, WeightSource


class Upcycled(WeightSource):
    """The weights of an MoE model, made from those of a `dense` model and from `new` routers."""

    def __init__(self, dense: WeightSource, new: WeightSource, model: ModelSpec) -> None:
        moe = model.moe
        assert moe
        self._dense = dense
        self._new = new
        self._is_gated = moe.expert.is_gated
        self._granularity = moe.dense.width // moe.expert.width
        self._scale = _weight_scale(moe, self._granularity)
        names = _names_with_experts(dense.names, model)
        self._routers = {
            name.replace("experts.up", "router") for name in names if "experts.up.w" in name
        }
        self.names = names | self._routers
        self._last_dense: Piece | None = None  # consecutive experts are cut from the same tensor

    def fill(self, piece: Piece) -> None:
        if piece.is_stacked or piece.name in self._routers:
            super().fill(piece)  # from `unsharded`
        else:
            self._dense.fill(piece)

    def unsharded(self, piece: Piece, expert: int | None) -> Tensor:
        if expert is None:
            return self._router_weight(piece)
        return self._expert_tensor(piece, expert)

    def _router_weight(self, piece: Piece) -> Tensor:
        """A new router that gives the same score to all the slices of one copy of the MLP."""
        drawn = self._new.unsharded(piece, None)
        copies = len(drawn) // self._granularity
        return drawn[:copies].repeat_interleave(self._granularity, 0)

    def _expert_tensor(self, piece: Piece, expert: int) -> Tensor:
        """One expert's weight or bias: its slice of the dense MLP's, scaled."""
        name = piece.name.replace("experts.", "")
        shape = list(piece.global_shape[1:])
        is_down = ".down." in piece.name
        if is_down and len(shape) == 1:  # the output's bias, which every expert gets in full
            return self._dense_tensor(name, shape)

        width_axis = 1 if is_down else 0
        shape[width_axis] *= self._granularity
        dense = self._dense_tensor(name, shape)
        # A gated MLP's up projection holds the gate and then the values, and both are sliced.
        sections = 2 if self._is_gated and not is_down else 1
        slices = dense.unflatten(width_axis, (sections, self._granularity, -1))
        own_slice = slices.select(width_axis + 1, expert % self._granularity)
        return own_slice.flatten(width_axis, width_axis + 1) * self._scale

    def _dense_tensor(self, name: str, shape: list[int]) -> Tensor:
        """Read an unsharded tensor of the dense model, unless it is the one that was read last."""
        if self._last_dense is None or self._last_dense.name != name:
            self._last_dense = Piece.unsharded(name, torch.empty(shape))
            self._dense.fill(self._last_dense)
        return self._last_dense.tensor


def _names_with_experts(dense_names: Iterable[str], model: ModelSpec) -> set[str]:
    """A dense model's tensor names, with the MLP of each MoE layer renamed as its experts."""
    prefixes = []
    for number, layer in enumerate(model.blocks):
        if isinstance(layer.feed_forward, MoESpec):
            prefixes.append(f"blocks.{number}.mlp.")
            prefixes.append(f"blocks.{number}.block.mlp.")  # inside an MTP module
    names = set()
    for name in dense_names:
        if name.startswith(tuple(prefixes)):
            names.add(name.replace(".mlp.", ".mlp.experts."))
        else:
            names.add(name)
    return names


def _weight_scale(moe: MoESpec, granularity: int) -> float:
    """The factor on an expert's weights that makes up for the router's weights on its output."""
    output_gain: float = granularity
    if moe.router.pre_softmax:  # the chosen experts' weights then sum to about top_k / experts
        output_gain *= moe.experts / moe.router.top_k
    # The output grows as this power of the weights: the activation's, and one for the matmul after.
    degree = ACTIVATION_TRAITS[moe.expert.activation].degree + 1
    return output_gain ** (1 / degree)
