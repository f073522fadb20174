"""Every collective that the library issues, with each difference between backends and versions.

A group of one rank is the single-process case: its collectives return at once.
"""

import contextlib
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_lite.messages import LostRank
from megatron_lite.parallel import tape, wire
from megatron_lite.parallel.stopwatch import Stopwatch

WAITS_FOR_RANKS = True  # for the supervisor, which tells a rank that waits from one that hangs
_ALL_GATHER = (
    "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
)
_REDUCE_SCATTER = (
    "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"
)

waiting = Stopwatch()  # for other ranks; off unless stragglers are being sought


class Work:
    """Communication in flight. Its tensors are not to be touched until `wait`, which may repeat."""

    def __init__(self, *handles: Any, then: Callable[[], object] | None = None) -> None:
        self._handles, self._then = handles, then

    def wait(self) -> None:
        handles, then = self._handles, self._then
        self._handles, self._then = (), None  # a second wait on a gloo handle can hang
        if handles:
            with naming_lost_ranks(), waiting.timing():
                for handle in handles:
                    handle.wait()
        if then:
            then()


@dataclass(frozen=True)
class Group:
    ranks: tuple[int, ...] = (0,)
    index: int = 0  # of this rank among them
    handle: Any = None  # None where there is no one to talk to
    is_gloo: bool = False

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def peers(self) -> list[int]:
        return [index for index in range(self.size) if index != self.index]

    def all_reduce(self, tensor: Tensor) -> Work:
        """Sum in place."""
        if self.handle is None:
            return Work()
        noted = _taped([tensor], [tensor])
        return Work(dist.all_reduce(tensor, group=self.handle, async_op=True), then=noted)

    def all_gather(self, whole: Tensor, part: Tensor) -> Work:
        """Join parts along the first dimension. `part` may be this rank's slice of `whole`."""
        if self.handle is None:
            return _copy(whole, part)
        if not self.is_gloo:
            return self._start(getattr(dist, _ALL_GATHER), whole, part)
        parts = whole.chunk(self.size)
        _copy(parts[self.index], part)
        return self._swap([parts[self.index]] * self.size, parts)

    def reduce_scatter(self, part: Tensor, whole: Tensor) -> Work:
        """Sum, and keep this rank's slice. `part` may be that slice of `whole`."""
        if self.handle is None:
            return _copy(part, whole)
        if not self.is_gloo:
            return self._start(getattr(dist, _REDUCE_SCATTER), part, whole)
        parts = whole.chunk(self.size)
        terms = [x if n == self.index else torch.empty_like(x) for n, x in enumerate(parts)]

        def add_up() -> None:
            _copy(part, terms.pop(self.index))
            for term in terms:
                part.add_(term)

        return Work(self._swap(parts, terms), then=add_up)

    def all_to_all(self, output: Tensor, source: Tensor, *rows: list[int]) -> Work:
        """Slice i of `source` goes to rank i; slice i of `output` comes from it. The slices are
        equal, unless `rows` gives those of the output and of the source."""
        if self.handle is None:
            return _copy(output, source)
        if not self.is_gloo:
            return self._start(dist.all_to_all_single, output, source, *rows)
        outputs, sources = (
            x.split(rows[n]) if rows else x.chunk(self.size) for n, x in enumerate((output, source))
        )
        _copy(outputs[self.index], sources[self.index])
        return self._swap(sources, outputs)

    def _start(self, collective: Any, output: Tensor, source: Tensor, *rest: Any) -> Work:
        noted = _taped([source], [output])
        return Work(collective(output, source, *rest, group=self.handle, async_op=True), then=noted)

    def _swap(self, sent: Sequence[Tensor], received: Sequence[Tensor]) -> Work:
        """Messages to and from each other rank. gloo's own collectives take twice as long."""
        sends, receives = (
            [(peer, each[peer]) for peer in self.peers if each[peer].numel()]
            for each in (sent, received)
        )
        return self.exchange(sends, receives) if sends or receives else Work()

    def exchange(
        self, sends: Sequence[tuple[int, Tensor]], receives: Sequence[tuple[int, Tensor]]
    ) -> Work:
        """One batch of untagged messages, each (peer's index, tensor), matched in their order."""
        if self.is_gloo and any(tensor.is_cuda for _, tensor in [*sends, *receives]):
            landings = [(peer, torch.empty_like(t, device="cpu")) for peer, t in receives]
            work = self.exchange([(peer, tensor.cpu()) for peer, tensor in sends], landings)
            pairs = zip(receives, landings, strict=True)
            return Work(work, then=lambda: [t.copy_(landed) for (_, t), (_, landed) in pairs])
        operations = [
            dist.P2POp(operation, tensor, self.ranks[peer], self.handle)
            for operation, messages in ((dist.isend, sends), (dist.irecv, receives))
            for peer, tensor in messages
        ]
        noted = _taped([x for _, x in sends], [x for _, x in receives])
        with naming_lost_ranks():
            work = Work(*dist.batch_isend_irecv(operations), then=operations.clear)
        return Work(work, then=noted) if noted else work

    def all_gather_object(self, value: Any) -> list[Any]:
        """All-gather of a plain Python value, as `wire.encode` takes them. For the host group."""
        own = self._encoded(value)
        if self.handle is None:
            return _decoded([own] * self.size)
        every = [torch.empty_like(own) for _ in self.ranks]
        with naming_lost_ranks():
            dist.all_gather(every, own, self.handle)
        return _decoded(every)

    def gather_object(self, value: Any) -> list[Any]:
        """Gather a plain Python value on the first rank. The others get an empty list."""
        own = self._encoded(value)
        count = self.size if self.index == 0 else 0
        if self.handle is None:
            return _decoded([own] * count)
        every = [torch.empty_like(own) for _ in range(count)]
        with naming_lost_ranks():
            dist.gather(own, every or None, self.ranks[0], self.handle)
        return _decoded(every)

    def _encoded(self, value: Any) -> Tensor:
        """A value's bytes, padded to the longest on any rank with spaces, which JSON ignores."""
        content = wire.encode(value)
        (longest,) = self.largest(len(content))
        return torch.frombuffer(bytearray(content.ljust(longest)), dtype=torch.uint8)

    def count(self, *conditions: bool) -> list[int]:
        """On how many ranks each condition holds. For the host group."""
        counts = torch.tensor(conditions, dtype=torch.int32)
        self.all_reduce(counts).wait()
        return counts.tolist()

    def largest(self, *numbers: int) -> list[int]:
        """The largest of each number on any rank. For the host group."""
        largest = torch.tensor(numbers, device="cpu")
        if self.handle is not None:
            with naming_lost_ranks():
                dist.all_reduce(largest, dist.ReduceOp.MAX, group=self.handle)
        return largest.tolist()


ALONE = Group()


def new_handle(ranks: Sequence[int], backend: str, timeout: timedelta, device: torch.device) -> Any:
    if backend == "nccl":
        # With priority, a collective starts before the product that it is to overlap. Without the
        # device, torch guesses one from the rank.
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*_timeout was specified")  # a false warning
            return dist.new_group(list(ranks), timeout, backend, options, device_id=device)
    # gloo's threads spin on a lock if they preempt its holder, so they are made as batch tasks.
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(AttributeError, OSError):  # only Linux has such tasks
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        return dist.new_group(list(ranks), timeout, backend)


def _decoded(encoded: Sequence[Tensor]) -> list[Any]:
    return [wire.decode(each.numpy().tobytes()) for each in encoded]


def _taped(sent: Sequence[Tensor], received: Sequence[Tensor]) -> Callable[[], None] | None:
    """Under `--rerun-mode`, notes what is sent. Its result notes what has arrived."""
    if (recorded := tape.current()) is None:
        return None
    tape.note(recorded, sent, sent=True)
    return lambda: tape.note(recorded, received, sent=False)


def _copy(target: Tensor, source: Tensor) -> Work:
    if target.data_ptr() != source.data_ptr():
        target.copy_(source)
    return Work()


@contextlib.contextmanager
def naming_lost_ranks() -> Iterator[None]:
    """The backends report a dead or silent peer as a RuntimeError from deep in their transport."""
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
