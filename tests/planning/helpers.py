"""Measuring inside a rank what the planner predicts."""

from collections import Counter

from megatron_lite.parallel.collectives import Group
from megatron_lite.parallel.zero.store import ParameterStore
from tests.faults import inject


def count_bytes():
    """Count the bytes that this rank's collectives send once training has begun."""
    sent = Counter()
    inside = []  # the collectives under way, of which only the outermost counts

    def counting(name, count):
        def call(real, group, *given):
            if not inside:
                sent[name] += count((group.size - 1) / group.size, *given)
            inside.append(name)
            work = real(group, *given)
            inside.pop()
            return work

        inject(Group, name, instead=call)

    inject(ParameterStore, "copy_master_weights", after=lambda *_: sent.clear())  # ends the start
    counting("all_reduce", lambda others, x: 2 * others * x.nbytes)
    counting("all_gather", lambda others, whole, _: others * whole.nbytes)
    counting("reduce_scatter", lambda others, _, whole: others * whole.nbytes)
    counting("all_to_all", lambda others, _, whole, *rows: others * whole.nbytes)
    counting("exchange", lambda _, sends, __: sum(x.nbytes for _, x in sends))
    return lambda: sum(sent.values())
