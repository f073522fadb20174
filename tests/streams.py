"""A model of NCCL's streams, played on the calls that real ranks made.

A group has one stream, which runs its calls in order. A call starts after all that its rank had
waited for by then, and ends only when its peers run their side of it. So a wait for one call is a
wait for all before it in that group.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Call:
    """One collective, or one batch of messages, that a rank posted."""

    name: str
    stream: str
    # Each a thing that some ranks must be running at once: the collective, or one message.
    meetings: tuple[tuple[tuple, frozenset[int]], ...]
    after: tuple[int, ...]  # the rank's calls that had been waited for, the last of each stream


@dataclass
class Timeline:
    """One rank's calls, and what may be in flight beside each piece of its arithmetic."""

    calls: list[Call] = field(default_factory=list)
    beside: list[tuple[str, list[Call]]] = field(default_factory=list)
    _awaited: dict[str, int] = field(default_factory=dict)
    _pending: list[int] = field(default_factory=list)
    _counts: Counter = field(default_factory=Counter)

    def post(self, name, stream, parties):
        """Record a call, and return its number.

        `parties` has the group's ranks for a collective, or the two ranks of each message.
        """
        meetings = []
        for ranks in parties:
            self._counts[stream, ranks] += 1
            meetings.append(((stream, ranks, self._counts[stream, ranks]), frozenset(ranks)))
        self._pending.append(len(self.calls))
        self.calls.append(Call(name, stream, tuple(meetings), tuple(self._awaited.values())))
        return self._pending[-1]

    def wait(self, number):
        """Record a wait for a call, and so for all before it on its stream."""
        stream = self.calls[number].stream
        self._awaited[stream] = max(number, self._awaited.get(stream, 0))
        self._pending = [n for n in self._pending if n > number or self.calls[n].stream != stream]

    def compute(self, label):
        """Record a piece of arithmetic, with the calls that may be in flight beside it."""
        self.beside.append((label, [self.calls[n] for n in self._pending]))

    def overlapping(self, label, name):
        """For each piece of arithmetic with this label, how many such calls may run beside it."""
        found = (calls for each, calls in self.beside if each == label)
        return [sum(call.name == name for call in calls) for calls in found]


def stuck_calls(timelines, *, one_queue):
    """Play all ranks' timelines, and return the calls that deadlock, each after its rank.

    With `one_queue`, a GPU has room for only one call at a time.
    """
    queues = defaultdict(list)
    for rank, timeline in enumerate(timelines):
        for number, call in reversed(list(enumerate(timeline.calls))):
            stream = "all" if one_queue else call.stream
            queues[rank, stream].append((number, call))  # the next call is the last
    ended = set()
    arrived = defaultdict(set)  # the ranks at each meeting
    moved = True
    while moved:
        before = len(ended), sum(map(len, arrived.values()))
        for (rank, _), queue in queues.items():
            while queue and all((rank, n) in ended for n in queue[-1][1].after):
                meetings = queue[-1][1].meetings
                for key, _ in meetings:
                    arrived[key].add(rank)
                if any(arrived[key] != ranks for key, ranks in meetings):
                    break
                ended.add((rank, queue.pop()[0]))
        moved = before != (len(ended), sum(map(len, arrived.values())))
    return [(rank, queue[-1][1].name) for (rank, _), queue in queues.items() if queue]
