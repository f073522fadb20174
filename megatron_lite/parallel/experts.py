"""Expert parallelism: dispatch sends tokens to their experts' ranks, and combine brings them back.

Each of those two is the other's backward pass. A token is copied once for each expert that it
chose, and for each rank that holds a shard of that expert. So expert tensor parallelism needs no
collective of its own: a shard is just a narrower expert. Rows move by gathers alone, and a token's
results are summed in a fixed order, so the result is deterministic.

Lepikhin et al., "GShard: Scaling Giant Models with Conditional Computation and Automatic Sharding",
https://arxiv.org/abs/2006.16668
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_lite.kernels.operators import opaque, traced
from megatron_lite.parallel.groups import LABELLED_AXES, Groups
from megatron_lite.parallel.labels import label_of

# An operator can take a string but not a process group, so it looks its groups up here.
_GROUPS_BY_LABEL: dict[str, Groups] = {}

# From rows sorted by expert, their routing weights and each expert's end offset, to output rows.
ExpertsFunction = Callable[[Tensor, Tensor, Tensor], Tensor]


class _Route(NamedTuple):
    """The permutations that take the tokens' copies to their experts. Operators take it as a list.

    The last two are left out where all experts are on this rank.
    """

    order: Tensor  # for each row, sorted by destination, which copy it is
    inverse: Tensor  # for each copy, which row it is
    splits: Tensor | None = None  # [2, ranks] on the CPU: rows to receive from each, and to send
    arrival_order: Tensor | None = None  # sorts the received rows by local expert


@dataclass(frozen=True)
class Dispatcher:
    """The token dispatcher of an MoE layer: it runs experts that may be on other ranks.

    A destination is one shard of one expert. Destinations are numbered by rank, then by expert.
    """

    label: str  # stands for the groups in a compiled graph
    shards: int  # of each expert: the expert tensor size
    local_experts: int
    destinations: int
    exchanges: bool  # whether tokens go through an all-to-all

    @classmethod
    def of(cls, groups: Groups, experts: int) -> "Dispatcher":
        """Make the dispatcher for a layer with this many experts in all."""
        label = " ".join(label_of(getattr(groups, axis)) for axis in LABELLED_AXES)
        _GROUPS_BY_LABEL[label] = groups
        destinations = experts * groups.expert_shards
        return cls(
            label=label,
            shards=groups.expert_shards,
            local_experts=destinations // groups.experts.size,
            destinations=destinations,
            exchanges=groups.experts.size > 1 or groups.experts.handle is not None,
        )

    def apply(
        self,
        experts: ExpertsFunction,
        x: Tensor,  # [tokens, h]
        choices: Tensor,  # [tokens, k]
        weights: Tensor,  # [tokens, k]
        is_kept: Tensor | None,  # [tokens, k]; a choice that was dropped is not sent
    ) -> Tensor:
        """Dispatch the tokens to their chosen experts, run those, and combine the results."""
        destinations = self._destinations_of(choices, is_kept)
        order, inverse, ends = _sort_by_expert(destinations.flatten().int(), self.destinations)
        route = [order, inverse]
        if self.exchanges:
            splits, arrival_order, ends = _plan_dispatch(ends, destinations.numel(), self.label)
            route += [splits, arrival_order]

        copies = choices.shape[1] * self.shards
        rows = _move_tokens(x, route, copies, False, self.label)  # dispatch
        weights = _move_tokens(weights.reshape(-1, 1), route, self.shards, False, self.label)
        results = experts(rows, weights, ends)
        return _move_tokens(results, route, copies, True, self.label)  # combine

    def sum_over_sequence(self, counts: Tensor) -> Tensor:
        """Sum a router's counts over the ranks that hold slices of the same sequences."""
        return _sum_expert_counts(counts, "tensor context", self.label)

    def sum_over_batch(self, counts: Tensor) -> Tensor:
        """Sum a router's counts over all ranks that hold this layer."""
        return _sum_expert_counts(counts, "stage", self.label)

    def _destinations_of(self, choices: Tensor, is_kept: Tensor | None) -> Tensor:
        """Return the destination of each copy of each token, as [tokens, k, shards]."""
        shards = torch.arange(self.shards, device=choices.device)
        choices = choices.unsqueeze(2)
        ranks = choices // self.local_experts * self.shards + shards
        destinations = ranks * self.local_experts + choices % self.local_experts
        if is_kept is not None and self.exchanges:
            # Dropped copies sort behind all others, and stay here.
            destinations = destinations.where(is_kept.unsqueeze(2), self.destinations)
        return destinations


def _dispatch(x: Tensor, route: _Route, copies: int, label: str) -> Tensor:
    """Copy each row of `x` to its experts' ranks, and return the local experts' rows, sorted."""
    rows = x.index_select(0, route.order // copies)
    if route.splits is None:
        return rows
    return _dispatch_all_to_all(rows, route.splits, route.arrival_order, label)


def _combine(rows: Tensor, route: _Route, copies: int, label: str) -> Tensor:
    """Return the experts' output rows to their tokens' ranks, and sum each token's copies."""
    if route.splits is not None:
        count = route.order.shape[0]
        rows = _combine_all_to_all(rows, route.splits, route.arrival_order, count, label)
    return rows.index_select(0, route.inverse).unflatten(0, (-1, copies)).sum(1)


class _MoveTokens(torch.autograd.Function):
    """Dispatch with combine as its backward pass, or combine with dispatch as its backward pass."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, route: list[Tensor], copies: int, is_combine: bool, label: str
    ) -> Tensor:
        ctx.save_for_backward(*route)
        ctx.copies = copies
        ctx.is_combine = is_combine
        ctx.label = label
        move = _combine if is_combine else _dispatch
        return move(x, _Route(*route), copies, label)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None, None]:
        move = _dispatch if ctx.is_combine else _combine
        return move(grad, _Route(*ctx.saved_tensors), ctx.copies, ctx.label), None, None, None, None


@traced
def _move_tokens(
    x: Tensor, route: list[Tensor], copies: int, is_combine: bool, label: str
) -> Tensor:
    """Dispatch or combine, as a differentiable operator that a compiled graph can hold."""
    return _MoveTokens.apply(x, route, copies, is_combine, label)


def _sort_by_expert_fake(destinations: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    order = destinations.new_empty(destinations.shape, dtype=torch.int64)
    inverse = destinations.new_empty(destinations.shape, dtype=torch.int64)
    return order, inverse, destinations.new_empty(count)


@opaque(_sort_by_expert_fake)
def _sort_by_expert(destinations: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sort the routed tokens by expert.

    Returns the permutation, its inverse, and the end offset of each of `count` destinations.
    """
    destinations, order = destinations.sort(stable=True)
    numbers = torch.arange(max(len(destinations), count), device=destinations.device)
    inverse = torch.empty_like(order).scatter_(0, order, numbers)
    ends = torch.searchsorted(destinations, numbers[:count], right=True, out_int32=True)
    return order, inverse, ends


def _plan_dispatch_fake(ends: Tensor, rows: int, label: str) -> tuple[Tensor, Tensor, Tensor]:
    group = _GROUPS_BY_LABEL[label].experts
    # In planning, where there are no peers, the load is taken to be even.
    arriving = rows if group.handle is None else torch.library.get_ctx().new_dynamic_size()
    splits = torch.empty(2, group.size, dtype=ends.dtype, device="cpu")
    arrival_order = ends.new_empty(arriving, dtype=torch.int64)
    return splits, arrival_order, ends.new_empty(len(ends) // group.size)


@opaque(_plan_dispatch_fake)
def _plan_dispatch(ends: Tensor, rows: int, label: str) -> tuple[Tensor, Tensor, Tensor]:
    """Exchange the token counts, so that each rank knows which rows dispatch will bring it.

    Returns a `_Route`'s `splits` and `arrival_order`, and each local expert's end offset. The host
    needs the splits, so it waits for the device here.
    """
    group = _GROUPS_BY_LABEL[label].experts
    sent = ends.diff(prepend=ends.new_zeros(1)).view(group.size, -1)  # [ranks, local experts]
    arriving = torch.empty_like(sent)
    group.all_to_all(arriving, sent).wait()
    splits = torch.stack([arriving, sent]).sum(2, dtype=ends.dtype).cpu()

    # The first expert gets one more row, of zeros: torch 2.11's kernels can fail on none at all.
    numbers = torch.arange(int(splits[0].sum()) + 1, device=ends.device)
    # Rows arrive in segments, by rank and then by local expert.
    segments = torch.searchsorted(arriving.flatten().cumsum(0), numbers, right=True, out_int32=True)
    arrival_order = (segments % sent.shape[1]).argsort(stable=True)
    local_ends = arriving.sum(0).cumsum(0, dtype=ends.dtype) + 1
    return splits, arrival_order, local_ends


def _dispatch_all_to_all_fake(x: Tensor, splits: Tensor, order: Tensor, label: str) -> Tensor:
    return x.new_empty(order.shape[0], x.shape[1])


@opaque(_dispatch_all_to_all_fake)
def _dispatch_all_to_all(x: Tensor, splits: Tensor, order: Tensor, label: str) -> Tensor:
    """Send the sorted rows to their experts' ranks, and sort those that arrive by local expert."""
    group = _GROUPS_BY_LABEL[label].experts
    arriving, sent = splits.tolist()
    by_rank = x.new_empty(len(order), x.shape[1])
    by_rank[-1].zero_()  # the extra row of `_plan_dispatch`
    group.all_to_all(by_rank[:-1], x[: sum(sent)].contiguous(), arriving, sent).wait()
    return by_rank.index_select(0, order)


def _combine_all_to_all_fake(
    x: Tensor, splits: Tensor, order: Tensor, rows: int, label: str
) -> Tensor:
    return x.new_empty(rows, x.shape[1])


@opaque(_combine_all_to_all_fake)
def _combine_all_to_all(x: Tensor, splits: Tensor, order: Tensor, rows: int, label: str) -> Tensor:
    """Send the experts' rows back to the ranks that dispatched them. Dropped copies get zeros."""
    group = _GROUPS_BY_LABEL[label].experts
    arrived, sent = splits.tolist()
    kept = sum(sent)
    by_rank = x.new_empty(len(order), x.shape[1])
    returned = x.new_empty(rows, x.shape[1])
    returned[kept:].zero_()
    by_rank.index_copy_(0, order, x)
    group.all_to_all(returned[:kept], by_rank[:-1], sent, arrived).wait()
    return returned


def _sum_expert_counts_fake(counts: Tensor, axes: str, label: str) -> Tensor:
    return counts.new_empty(counts.shape)


@opaque(_sum_expert_counts_fake)
def _sum_expert_counts(counts: Tensor, axes: str, label: str) -> Tensor:
    """All-reduce a copy of `counts` over each of `axes`, whose names are separated by spaces."""
    total = counts.clone(memory_format=torch.contiguous_format)
    for axis in axes.split():
        getattr(_GROUPS_BY_LABEL[label], axis).all_reduce(total).wait()
    return total
