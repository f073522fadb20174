"""Every collective that the library issues, as a method of `Group`.

The differences between NCCL and gloo, and between versions of torch, are all in this file.
A group of one rank is the single-process case: its collectives return at once.
"""

import contextlib
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_lite.messages import LostRank
from megatron_lite.parallel import wire

WAITS_FOR_RANKS = True  # for the supervisor, which tells a rank that waits from one that hangs

# Newer versions of torch have other names for these two collectives.
_ALL_GATHER = (
    "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
)
_REDUCE_SCATTER = (
    "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"
)

# Point-to-point messages: the peer's index in the group, and the tensor to send or to fill.
Messages = Sequence[tuple[int, Tensor]]


class Waitable(Protocol):
    """An asynchronous operation: one of torch's handles, or a `Work`."""

    def wait(self) -> object: ...


class Work:
    """A handle on asynchronous communication, whose tensors must not be touched until `wait`.

    `then` runs once, after all of `handles` have finished. `Work()` is already finished.
    """

    def __init__(self, *handles: Waitable, then: Callable[[], object] | None = None) -> None:
        self._handles = handles
        self._then = then

    def wait(self) -> None:
        """Wait until the results can be used. Calling it again does nothing."""
        handles = self._handles
        then = self._then
        self._handles = ()  # a second wait on a gloo handle can hang
        self._then = None
        if handles:
            with naming_lost_ranks():
                for handle in handles:
                    handle.wait()
        if then:
            then()


class Observer:
    """A hook that sees each asynchronous transfer of tensors in a group, for diagnostics.

    Attach one with `Groups.observed_by`. It sees a transfer once, and to its end, if it was
    attached when the transfer began.
    """

    def before_sending(self, sent: Sequence[Tensor]) -> None:
        """Called with a transfer's inputs, just before it starts."""

    def wait_for(self, work: Work, received: Sequence[Tensor]) -> None:
        """Called to wait for a transfer, which it must do. `received` is valid afterwards."""
        work.wait()


@dataclass(frozen=True)
class Group:
    """A set of ranks that communicate, with their collectives. The default is one lone rank."""

    ranks: tuple[int, ...] = (0,)
    index: int = 0  # of this rank in `ranks`
    handle: Any = None  # torch's process group; None where there is no one to talk to
    is_gloo: bool = False
    observers: list[Observer] = field(default_factory=list, init=False, repr=False, compare=False)

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def peers(self) -> list[int]:
        """The indexes of the other ranks."""
        return [index for index in range(self.size) if index != self.index]

    def all_reduce(self, tensor: Tensor) -> Work:
        """Start to sum `tensor` over the ranks, in place."""
        if self.handle is None:
            return Work()
        return self._start(dist.all_reduce, tensor)

    def all_reduce_max(self, tensor: Tensor) -> Work:
        """Start to take each element's maximum over the ranks, in place."""
        if self.handle is None:
            return Work()
        return self._start(partial(dist.all_reduce, op=dist.ReduceOp.MAX), tensor)

    def all_gather(self, output: Tensor, shard: Tensor) -> Work:
        """Start to concatenate every rank's `shard` into `output`, along the first dimension.

        `shard` may be this rank's slice of `output`.
        """
        if self.handle is None:
            return _copy(output, shard)
        if not self.is_gloo:
            return self._start(getattr(dist, _ALL_GATHER), output, shard)
        shards = output.chunk(self.size)
        _copy(shards[self.index], shard)
        return self._exchange_with_peers([shards[self.index]] * self.size, shards)

    def reduce_scatter(self, shard: Tensor, source: Tensor) -> Work:
        """Start to sum `source` over the ranks, leaving this rank's slice of the sum in `shard`.

        `shard` may be that slice of `source`.
        """
        if self.handle is None:
            return _copy(shard, source)
        if not self.is_gloo:
            return self._start(getattr(dist, _REDUCE_SCATTER), shard, source)
        slices = source.chunk(self.size)
        terms = list(slices)
        for peer in self.peers:
            terms[peer] = torch.empty_like(slices[peer])

        def add_terms() -> None:
            _copy(shard, terms.pop(self.index))
            for term in terms:
                shard.add_(term)

        return Work(self._exchange_with_peers(slices, terms), then=add_terms)

    def all_to_all(
        self,
        output: Tensor,
        source: Tensor,
        output_splits: list[int] | None = None,
        source_splits: list[int] | None = None,
    ) -> Work:
        """Start to send slice i of `source` to rank i, and to receive slice i of `output` from it.

        The slices are equal, unless both lists of splits give the rows of each.
        """
        if self.handle is None:
            return _copy(output, source)
        if not self.is_gloo:
            splits = [] if output_splits is None else [output_splits, source_splits]
            return self._start(dist.all_to_all_single, output, source, *splits)
        outputs = self._split(output, output_splits)
        sources = self._split(source, source_splits)
        _copy(outputs[self.index], sources[self.index])
        return self._exchange_with_peers(sources, outputs)

    def exchange(self, sends: Messages, receives: Messages) -> Work:
        """Start one batch of point-to-point messages. They have no tags, and match by order."""
        if self.is_gloo and any(tensor.is_cuda for _, tensor in [*sends, *receives]):
            return self._exchange_through_host(sends, receives)
        operations = [
            dist.P2POp(operation, tensor, self.ranks[peer], self.handle)
            for operation, messages in ((dist.isend, sends), (dist.irecv, receives))
            for peer, tensor in messages
        ]
        for observer in self.observers:
            observer.before_sending([tensor for _, tensor in sends])
        with naming_lost_ranks():
            handles = dist.batch_isend_irecv(operations)
        work = Work(*handles, then=operations.clear)  # which keeps the tensors alive until then
        for observer in self.observers:
            work = Work(then=partial(observer.wait_for, work, [tensor for _, tensor in receives]))
        return work

    # The next four are for the host group. They take Python values, and wait for their result.

    def all_gather_object(self, value: Any) -> list[Any]:
        """Return every rank's `value`, which may be of any type that `wire.encode` takes."""
        encoded = self._encode_padded(value)
        if self.handle is None:
            return _decode([encoded] * self.size)
        gathered = [torch.empty_like(encoded) for _ in self.ranks]
        with naming_lost_ranks():
            dist.all_gather(gathered, encoded, self.handle)
        return _decode(gathered)

    def gather_object(self, value: Any) -> list[Any]:
        """Return every rank's `value` on the first rank, and an empty list on the others."""
        encoded = self._encode_padded(value)
        count = self.size if self.index == 0 else 0
        if self.handle is None:
            return _decode([encoded] * count)
        gathered = [torch.empty_like(encoded) for _ in range(count)]
        with naming_lost_ranks():
            dist.gather(encoded, gathered or None, self.ranks[0], self.handle)
        return _decode(gathered)

    def count(self, *conditions: bool) -> list[int]:
        """For each condition, return the number of ranks on which it holds."""
        counts = torch.tensor(conditions, dtype=torch.int32)
        self.all_reduce(counts).wait()
        return counts.tolist()

    def largest(self, *numbers: int) -> list[int]:
        """For each number, return its maximum over the ranks."""
        maxima = torch.tensor(numbers, device="cpu")
        if self.handle is not None:
            with naming_lost_ranks():
                dist.all_reduce(maxima, dist.ReduceOp.MAX, group=self.handle)
        return maxima.tolist()

    def _start(self, collective: Callable[..., Any], output: Tensor, *arguments: Any) -> Work:
        """Launch one of torch's collectives. Its input follows `output`, unless it is in place."""
        for observer in self.observers:
            observer.before_sending([arguments[0] if arguments else output])
        work = Work(collective(output, *arguments, group=self.handle, async_op=True))
        for observer in self.observers:
            work = Work(then=partial(observer.wait_for, work, [output]))
        return work

    def _split(self, tensor: Tensor, splits: list[int] | None) -> Sequence[Tensor]:
        """Cut `tensor` into a slice for each rank: of the given numbers of rows, or equal."""
        if splits is None:
            return tensor.chunk(self.size)
        return tensor.split(splits)

    def _exchange_with_peers(self, sent: Sequence[Tensor], received: Sequence[Tensor]) -> Work:
        """Send `sent[i]` to each other rank i, and receive `received[i]` from it.

        On gloo this stands in for gathers, scatters and all-to-alls, which take twice as long.
        """
        sends = [(peer, sent[peer]) for peer in self.peers if sent[peer].numel()]
        receives = [(peer, received[peer]) for peer in self.peers if received[peer].numel()]
        if not sends and not receives:
            return Work()
        return self.exchange(sends, receives)

    def _exchange_through_host(self, sends: Messages, receives: Messages) -> Work:
        """Exchange a GPU's tensors by way of copies on the CPU, which is all that gloo can send."""
        host_receives = [(peer, torch.empty_like(x, device="cpu")) for peer, x in receives]
        host_sends = [(peer, x.cpu()) for peer, x in sends]

        def copy_to_device() -> None:
            for (_, target), (_, arrived) in zip(receives, host_receives, strict=True):
                target.copy_(arrived)

        return Work(self.exchange(host_sends, host_receives), then=copy_to_device)

    def _encode_padded(self, value: Any) -> Tensor:
        """Encode a value as bytes, padded to the longest of any rank with spaces (valid JSON)."""
        content = wire.encode(value)
        (longest,) = self.largest(len(content))
        return torch.frombuffer(bytearray(content.ljust(longest)), dtype=torch.uint8)


ALONE = Group()


def new_handle(ranks: Sequence[int], backend: str, timeout: timedelta, device: torch.device) -> Any:
    """Create torch's process group for `ranks`. Every rank of the job calls this, member or not."""
    if backend != "nccl":
        with _starting_batch_threads():
            return dist.new_group(list(ranks), timeout, backend)
    # With priority, a collective starts before the matmul that it is to overlap.
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*_timeout was specified")  # a false warning
        # Without the device, torch guesses one from the rank.
        return dist.new_group(list(ranks), timeout, backend, options, device_id=device)


@contextlib.contextmanager
def _starting_batch_threads() -> Iterator[None]:
    """Give threads that start in this context Linux's batch policy, under which none preempts.

    gloo's threads spin on a lock if they preempt its holder.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(AttributeError, OSError):  # only Linux has this policy
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


@contextlib.contextmanager
def naming_lost_ranks() -> Iterator[None]:
    """Turn a backend's RuntimeError about a dead or silent peer into a `LostRank` with advice."""
    try:
        yield
    except RuntimeError as error:
        if re.search(r"timed out|timeout", str(error), re.IGNORECASE):
            raise LostRank(
                "another rank did not answer within --distributed-timeout-minutes: it hangs, or "
                "needs a longer timeout"
            ) from error
        if re.search(r"closed|reset by peer|broken pipe|refused|failed to recv", str(error), re.I):
            raise LostRank(
                "lost the connection to another rank: it was killed, perhaps for lack of memory, "
                "or its node failed"
            ) from error
        raise


def _decode(encoded: Sequence[Tensor]) -> list[Any]:
    return [wire.decode(content.numpy().tobytes()) for content in encoded]


def _copy(target: Tensor, source: Tensor) -> Work:
    """Copy on this rank, unless both are the same memory, and return a finished `Work`."""
    if target.data_ptr() != source.data_ptr():
        target.copy_(source)
    return Work()
