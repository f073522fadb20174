"""Making one rank of a training run fail."""

import os

import megatron_lite.runtime.supervisor
from megatron_lite.messages import UserError
from megatron_lite.training.batches import Batches


def mistake():
    raise UserError("the disk is on fire")


def plant(fault, rank):
    """Make this rank meet `fault` as it reads its second batch."""
    read = Batches.for_training

    def for_training(self, consumed, *others):
        if consumed and int(os.environ["RANK"]) == rank:
            fault()
        return read(self, consumed, *others)

    Batches.for_training = for_training
    megatron_lite.runtime.supervisor.GRACE_SECONDS = 1.5
