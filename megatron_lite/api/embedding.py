"""The public `VocabParallelEmbedding`: the model's own, with checks of how it is called."""

import functools
from collections.abc import Callable
from typing import ParamSpec

import torch
from torch import Tensor

from megatron_lite.messages import UserError, require
from megatron_lite.parallel.groups import Groups
from megatron_lite.parallel.parameters import checksum
from megatron_lite.parallel.tensor import layers
from megatron_lite.torch_internals import assert_on_device, has_imported_compiler, is_in_backward

_Arguments = ParamSpec("_Arguments")


def _never_compiled(method: Callable[_Arguments, Tensor]) -> Callable[_Arguments, Tensor]:
    """Do as `torch.compiler.disable`, but without importing the compiler, which takes seconds."""

    @functools.wraps(method)
    def eager(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> Tensor:
        if has_imported_compiler():
            return torch.compiler.disable(method)(*arguments, **keywords)
        return method(*arguments, **keywords)

    return eager


class VocabParallelEmbedding(layers.VocabParallelEmbedding):
    """A token embedding whose vocabulary is split over the tensor ranks: ids -> [..., width].

    `loss` and `logits` use the same table as the output projection.
    """

    def __init__(self, vocab_size: int, width: int, groups: Groups, *, std: float = 0.02) -> None:
        super().__init__(vocab_size, width, groups, std=std)
        self._losses_without_backward: set[object] = set()  # a ticket for each
        self._has_compared_labels = False

    # Traced by torch.compile, `forward` and `loss` would lose gradients in some versions of torch.
    @_never_compiled
    def forward(self, tokens: Tensor) -> Tensor:
        self._require_in_vocabulary(tokens)
        return super().forward(tokens)

    @_never_compiled
    def loss(
        self, hidden: Tensor, labels: Tensor, token_weights: Tensor | float | None = None
    ) -> Tensor:
        """Project `hidden` to logits, and return their mean or weighted cross-entropy.

        The table's gradient is added at once, so any scale belongs in `token_weights`.
        """
        if hidden.shape[:-1] != labels.shape:
            raise UserError(f"hidden {[*hidden.shape]} and labels {[*labels.shape]} do not match")
        if is_in_backward():
            raise UserError("loss would add its gradient twice; call it outside any checkpoint")
        self._require_in_vocabulary(labels)
        weights = _weight_of_each_label(labels, token_weights)
        self._require_same_labels(labels)

        loss = super().loss(hidden, labels, weights)
        if loss.requires_grad:
            ticket = object()
            self._losses_without_backward.add(ticket)
            loss.register_hook(lambda _: self._losses_without_backward.discard(ticket))
        return loss

    @torch.no_grad()
    def logits(self, hidden: Tensor) -> Tensor:
        """Return all logits on every tensor rank, with no gradient: [..., vocab_size] in fp32."""
        group = self.region.group
        shard = (hidden @ self.weight.T).movedim(-1, 0).contiguous()  # [own rows, ...]
        gathered = shard.new_empty(group.size * len(shard), *shard.shape[1:])
        group.all_gather(gathered, shard).wait()
        return gathered[: self._vocab_size].movedim(0, -1).float()

    @property
    def _vocab_size(self) -> int:
        return self.weight.spec.global_shape[0]

    def _require_same_labels(self, labels: Tensor) -> None:
        """Refuse labels that differ among the tensor ranks.

        This waits for the device, so only the first call checks. That shows a wrong sampler.
        """
        group = self.region.group
        if self._has_compared_labels or group.size == 1:
            return
        own_checksum = torch.tensor([checksum(labels.contiguous())], device=labels.device)
        checksums = own_checksum.new_empty(group.size)
        group.all_gather(checksums, own_checksum).wait()
        if len(set(checksums.tolist())) > 1:
            raise UserError(
                "ranks that share a matrix were given different labels; choose each rank's "
                "samples by groups.data_rank and groups.data_size, and shuffle them by one seed"
            )
        self._has_compared_labels = True

    def _require_in_vocabulary(self, ids: Tensor) -> None:
        size = self._vocab_size
        message = f"ids must be from 0 to {size - 1}; to mask a label, give its token a weight of 0"
        assert_on_device(((ids >= 0) & (ids < size)).all(), message)


def awaits_backward(embedding: VocabParallelEmbedding) -> bool:
    """Whether a loss has added its gradient to the table, and has had no backward pass."""
    return bool(embedding._losses_without_backward)


def _weight_of_each_label(labels: Tensor, token_weights: Tensor | float | None) -> Tensor:
    """Broadcast `token_weights` to the labels' shape, in fp32. With none, they give the mean."""
    if token_weights is None:
        token_weights = 1 / labels.numel()
    shape = getattr(token_weights, "shape", ())
    trailing_sizes = zip(reversed(shape), reversed(labels.shape), strict=False)
    broadcasts = all(given in (1, wanted) for given, wanted in trailing_sizes)
    require(
        hasattr(token_weights, "__float__") and broadcasts,
        "token_weights",
        token_weights,
        "a number, or a tensor of the labels' shape",
    )
    return torch.ones_like(labels, dtype=torch.float32).mul_(token_weights)
