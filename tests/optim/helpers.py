"""A fault that the tests of several update rules inject."""

import os

import torch

from megatron_lite.parallel.zero.store import ParameterStore
from tests.faults import inject


def overflow_on_rank_1_in_step_2():
    """Make one shard of the reduced gradient infinite, on that rank alone."""
    calls = []

    def spoil(_, store):
        calls.append(store)
        if len(calls) == 2 and os.environ["RANK"] == "1":
            bucket = store.buckets[-1]
            bucket.gradients[bucket.shard] = torch.inf

    inject(ParameterStore, "finish_gradients", after=spoil)
