"""Expert parallelism: tokens go to their experts' ranks, and the results come back.

Each of those two moves is the other's backward pass. A token is copied once for each expert that it
chose, and for each rank that shares that expert. So expert tensor parallelism needs no collective
of its own: a shard is just a narrower expert. Rows move by gathers alone, and a token's results are
summed in a fixed order.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron_lite.kernels.operators import opaque, traced
from megatron_lite.parallel.groups import Groups

# A compiled graph can hold a name but not a process group.
_BY_NAME: dict[str, Groups] = {}


@dataclass(frozen=True)
class Dispatcher:
    name: str
    shards: int
    own_experts: int
    slots: int  # for each rank of the group, its experts
    exchanges: bool

    @classmethod
    def of(cls, groups: Groups, experts: int) -> "Dispatcher":
        used = groups.tensor, groups.context, groups.replicas, groups.experts
        # The same on every rank, so that ranks share the compiler's cache.
        name = " ".join(f"{group.size}{'*' * (group.handle is None)}" for group in used)
        _BY_NAME[name], slots = groups, experts * groups.expert_shards
        exchanges = groups.experts.size > 1 or groups.experts.handle is not None
        return cls(name, groups.expert_shards, slots // groups.experts.size, slots, exchanges)

    def apply(
        self,
        experts: Callable[[Tensor, Tensor, Tensor], Tensor],  # of rows, their weights, and ends
        x: Tensor,  # [tokens, h]
        choices: Tensor,  # [tokens, k]
        weights: Tensor,  # [tokens, k]
        is_kept: Tensor | None,  # [tokens, k]; a choice that was dropped is not sent
    ) -> Tensor:
        own, shards = self.own_experts, torch.arange(self.shards, device=x.device)
        choices = choices.unsqueeze(2)
        slots = (choices // own * self.shards + shards) * own + choices % own
        if is_kept is not None and self.exchanges:
            slots = slots.where(is_kept.unsqueeze(2), self.slots)
        *route, ends = _sort(slots.flatten().int(), self.slots)
        if self.exchanges:
            *more, ends = _plan_exchange(ends, slots.numel(), self.name)
            route += more
        copies = choices.shape[1] * self.shards
        rows = _move(x, route, copies, False, self.name)
        weights = _move(weights.reshape(-1, 1), route, self.shards, False, self.name)
        return _move(experts(rows, weights, ends), route, copies, True, self.name)

    def sum_over_sequence(self, counts: Tensor) -> Tensor:
        """Their sum over the ranks that share each sequence."""
        return _total(counts, "tensor context", self.name)

    def sum_over_batch(self, counts: Tensor) -> Tensor:
        """Their sum over all ranks that hold this layer."""
        return _total(counts, "stage", self.name)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, route: list[Tensor], *rest: Any) -> Tensor:
        ctx.save_for_backward(*route)
        ctx.rest = rest
        return _moved(x, route, *rest)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        copies, back, name = ctx.rest
        return _moved(grad, list(ctx.saved_tensors), copies, not back, name), *[None] * 4


@traced
def _move(x: Tensor, route: list[Tensor], copies: int, back: bool, name: str) -> Tensor:
    return _Move.apply(x, route, copies, back, name)


def _moved(x: Tensor, route: list[Tensor], copies: int, back: bool, name: str) -> Tensor:
    order, places, *exchange = route
    if not back:
        x = x.index_select(0, order // copies)
    if exchange:
        x = _exchange(x, *exchange, order.shape[0], back, name)
    return x.index_select(0, places).unflatten(0, (-1, copies)).sum(1) if back else x


def _indexes(like: Tensor, *sizes: Any) -> list[Tensor]:
    return [like.new_empty(size, dtype=torch.int64) for size in sizes]


@opaque(lambda slots, count: (*_indexes(slots, slots.shape, slots.shape), slots.new_empty(count)))
def _sort(slots: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Which copy each row is, which row each copy is, and where each slot's rows end."""
    slots, order = slots.sort(stable=True)
    numbers = torch.arange(max(len(slots), count), device=slots.device)
    places = torch.empty_like(order).scatter_(0, order, numbers)
    return order, places, torch.searchsorted(slots, numbers[:count], right=True, out_int32=True)


def _planned(ends: Tensor, rows: int, name: str) -> tuple[Tensor, ...]:
    group = _BY_NAME[name].experts
    # In planning, where there are no peers, the load is taken to be even.
    arriving = rows if group.handle is None else torch.library.get_ctx().new_dynamic_size()
    sizes = torch.empty(2, group.size, dtype=ends.dtype, device="cpu")
    return sizes, *_indexes(ends, arriving), ends.new_empty(len(ends) // group.size)


@opaque(_planned)
def _plan_exchange(ends: Tensor, rows: int, name: str) -> tuple[Tensor, Tensor, Tensor]:
    """The rows to get from each rank and to send to it, on the host, which waits for them here;
    the order by expert of those that arrive; and where each expert's end."""
    group = _BY_NAME[name].experts
    sent = ends.diff(prepend=ends.new_zeros(1)).view(group.size, -1)
    arriving = torch.empty_like(sent)
    group.all_to_all(arriving, sent).wait()
    sizes = torch.stack([arriving, sent]).sum(2, dtype=ends.dtype).cpu()
    # The first expert gets one more row, of zeros: torch 2.11's kernels can fail on none at all.
    numbers = torch.arange(int(sizes[0].sum()) + 1, device=ends.device)
    slots = torch.searchsorted(arriving.flatten().cumsum(0), numbers, right=True, out_int32=True)
    order = (slots % sent.shape[1]).argsort(stable=True)
    return sizes, order, arriving.sum(0).cumsum(0, dtype=ends.dtype) + 1


def _exchanged(x: Tensor, _: Tensor, order: Tensor, rows: int, back: bool, name: str) -> Tensor:
    return x.new_empty(rows if back else order.shape[0], x.shape[1])


@opaque(_exchanged)
def _exchange(x: Tensor, sizes: Tensor, order: Tensor, rows: int, back: bool, name: str) -> Tensor:
    group, (arriving, sent) = _BY_NAME[name].experts, sizes.tolist()
    by_rank, kept = x.new_empty(len(order), x.shape[1]), sum(sent)
    if not back:
        by_rank[-1].zero_()
        group.all_to_all(by_rank[:-1], x[:kept].contiguous(), arriving, sent).wait()
        return by_rank.index_select(0, order)
    returned = x.new_empty(rows, x.shape[1])
    returned[kept:].zero_()
    group.all_to_all(returned[:kept], by_rank.index_copy_(0, order, x)[:-1], sent, arriving).wait()
    return returned


@opaque(lambda counts, *_: counts.new_empty(counts.shape))
def _total(counts: Tensor, axes: str, name: str) -> Tensor:
    total = counts.clone(memory_format=torch.contiguous_format)
    for axis in axes.split():
        getattr(_BY_NAME[name], axis).all_reduce(total).wait()
    return total
