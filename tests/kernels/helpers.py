"""Watching the compiler inside a rank."""


def count_graphs():
    from torch._dynamo.utils import counters

    return lambda: counters["stats"]["unique_graphs"]
