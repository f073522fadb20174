"""A block's contract. It takes activations [s / slices, b, h] and a `ForwardContext`, and returns
activations. Whatever else it needs of the run, or has to tell it, goes through that context."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megatron_lite.kernels.attention import Mask, attend
from megatron_lite.kernels.compiler import compiled
from megatron_lite.kernels.dropout import dropout, fold
from megatron_lite.messages import require
from megatron_lite.model.rope import rotate
from megatron_lite.parallel.context import ContextRegion

OWN = "\0"  # a prefix of the library's own metrics, which no name of a recipe's can have
CHOSEN, KEPT, SO_FAR = (OWN + name for name in ("chosen", "kept", "so far"))
PREDICTION_LOSS, LOGIT_Z_LOSS = OWN + "mtp", OWN + "logit_z_loss"


class BatchInputs(NamedTuple):
    """What all blocks are told of a microbatch."""

    positions: Tensor  # [s / slices, b]
    head_share: Tensor  # the number of this rank's slice of the heads
    region: ContextRegion
    rotations: Tensor | None = None
    rotary_interleaved: bool = False
    mask: Mask | None = None
    sample_keys: Tensor | None = None  # [b]; None turns dropout off
    token_keys: Tensor | None = None  # [s / slices, b]
    hidden_dropout: float = 0.0
    attention_dropout: float = 0.0
    cache: Callable[[Tensor, Tensor, Any, int], Tensor] | None = None  # attends, in generation
    so_far: Tensor | None = None  # [experts]: this block's choices in the step's earlier passes
    ahead: Tensor | None = None  # embeddings of later tokens, for multi-token prediction
    window_rotations: Tensor | None = None  # in place of `rotations`, for a layer with a window
    query_gain: float = 1.0
    window: int = 0  # this block's


class Metric(NamedTuple):
    name: str
    value: Tensor  # a mean over the tokens that this rank has
    loss_weight: float  # 0 for one that is only logged
    layer: int = 0


class ForwardContext:
    """For one pass through one block."""

    def __init__(self, inputs: BatchInputs, layer_key: Tensor | None) -> None:
        self._inputs, self._layer_key, self._dropouts = inputs, layer_key, 0
        self._metrics: list[Metric] = []

    @property
    def positions(self) -> Tensor:
        return self._inputs.positions

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Causal attention on [s, b, heads or groups, d], with the run's positions and masks."""
        inputs, region = self._inputs, self._inputs.region
        q = q if inputs.query_gain == 1 else q * inputs.query_gain
        q, k = self._rotate(q), self._rotate(k)
        if inputs.cache is not None:
            return inputs.cache(q, k, v, inputs.window)
        # With too few groups for the context ranks, each gets a copy of the one that it needs.
        copies = region.size // math.gcd(k.shape[2], region.size)
        if copies > 1:
            k, v = (x.repeat_interleave(copies, 2) for x in (k, v))
        q, k, v = (region.enter(x) for x in (q, k, v))
        keys = self._next_keys(self._head_keys(len(q), q.shape[2]))
        y = attend(q, k, v, inputs.mask, keys, inputs.attention_dropout, inputs.window)
        return region.leave(y)

    def dropout(self, x: Tensor, rate: float | None = None) -> Tensor:
        """On [s / slices, b, features], with the same masks on every layout."""
        rate = self._inputs.hidden_dropout if rate is None else rate
        return dropout(x, self._next_keys(self._inputs.token_keys), rate)

    def add_loss(self, name: str, value: Tensor, weight: float = 1.0) -> None:
        """Add `weight` times the mean of `value` to the loss, and log that mean."""
        require(isinstance(name, str) and name.isprintable(), "a metric's name", name, "a text")
        self._add_loss(name, value, weight)

    def log_metric(self, name: str, value: Tensor) -> None:
        self.add_loss(name, value.detach(), 0.0)

    def _add_loss(self, name: str, value: Tensor, weight: float) -> None:
        if weight and torch.is_grad_enabled() and not value.requires_grad:
            weight = 0.0  # it depends on frozen parameters alone
        self._metrics.append(Metric(name, value.float().mean(), weight))

    def _count(self, name: str, counts: Tensor) -> None:
        self._metrics.append(Metric(name, counts, 0.0))

    def _rotate(self, x: Tensor) -> Tensor:
        rotations = self._inputs.rotations
        return x if rotations is None else rotate(x, rotations, self._inputs.rotary_interleaved)

    def _head_keys(self, length: int, heads: int) -> Tensor | None:
        """[b, heads, s]"""
        keys, share = self._inputs.sample_keys, self._inputs.head_share
        if keys is None or not self._inputs.attention_dropout:
            return None
        numbers = torch.arange(max(length, heads), dtype=torch.int32, device=keys.device)
        keys = fold(keys.unsqueeze(1), ~(numbers[:heads] + share * heads))
        return fold(keys.unsqueeze(2), numbers[:length])

    def _next_keys(self, keys: Tensor | None) -> Tensor | None:
        self._dropouts += 1
        return None if keys is None else fold(keys, self._layer_key + (self._dropouts - 1))  # type: ignore[operator]


def call(part: nn.Module, x: Tensor, context: ForwardContext) -> Tensor:
    """A part is given the context only if its `forward` has an argument of that name."""
    y = part(x, context=context) if getattr(part, "_takes_context", False) else part(x)
    is_alike = isinstance(y, torch.Tensor) and y.shape == x.shape
    require(is_alike, "the result of a part", y, "one tensor of the shape of its input")
    return y.to(x.dtype)


def run_block(
    block: nn.Module, x: Tensor, inputs: BatchInputs, layer_key: Tensor | None, after_block: Any
) -> tuple[Tensor, list[Metric]]:
    context = ForwardContext(inputs, layer_key)
    y = call(block, x, context)
    if after_block is not None:
        result = after_block(y, context)
        require(result is None, "the result of after_block", result, "None; a block may change x")
    return y, context._metrics


run_compiled_block = compiled(run_block)  # one graph serves all blocks that are alike
