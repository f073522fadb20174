"""A fault that the tests of several update rules inject."""

import os

import torch

from megatron_lite.parallel.zero.store import ParameterStore


def overflow_on_rank_1_in_step_2():
    """Make one shard of the reduced gradient infinite, on that rank alone."""
    finish = ParameterStore.finish_gradients
    calls = []

    def spoiled(self):
        finish(self)
        calls.append(self)
        if len(calls) == 2 and os.environ["RANK"] == "1":
            bucket = self.buckets[-1]
            bucket.gradients[bucket.shard] = torch.inf

    ParameterStore.finish_gradients = spoiled
