"""Counting a run's calls of the simulated driver, step by step."""

from functools import partial
from itertools import pairwise

from tests.cuda import driver, lone_rank
from tests.cuda.helpers import GRAPHS_AT_ONCE, at_each_step, train


def count_calls(*names):
    lone_rank.leave_the_weights_undrawn()
    return at_each_step(lambda: [driver.count(name) for name in names])


def in_each_step(name, flags, ranks=1):
    """On each rank, from the second step on. The first compiles, and captures any graphs."""
    run = train(f"{flags} {GRAPHS_AT_ONCE}", ranks, before=partial(count_calls, name))
    return [[now[0] - before[0] for before, now in pairwise(counts)] for counts in run.results]
