"""What the fork server does once, so that no rank has to."""

import contextlib
import gc
import os

import torch._dynamo  # noqa: F401

import megatron_lite.api
import megatron_lite.training.logging.events
import megatron_lite.training.setup  # noqa: F401
import pretrain_gpt  # noqa: F401
from megatron_lite.data import samples
from tests import faults, ranks, strict  # noqa: F401
from tests.models import datasets_of, settings_of

with contextlib.suppress(ImportError):
    import s3fs  # noqa: F401

# A rank imports the module of each function that it is given, and so what test modules import.
with contextlib.suppress(ImportError):
    import hypothesis.strategies  # noqa: F401
    import pytest  # noqa: F401


def _keep_the_order_of_mock_data():
    """Shuffle the mock data of `TINY` here, since that takes longer than such a run's steps."""
    kept = {}
    server = os.getpid()

    def build_or_reuse(build_order, lengths, epochs, seed, progress):
        key = (hash(lengths.tobytes()), epochs, seed)
        order = kept.get(key) or build_order(lengths, epochs, seed, progress)
        if os.getpid() == server:  # a rank's own orders are freed as usual
            kept[key] = order
        return order

    faults.inject(samples, "build_order", instead=build_or_reuse)
    datasets_of(settings_of("--eval-iters 1 --device cpu"))


_keep_the_order_of_mock_data()
gc.freeze()  # or a rank's collections would visit, and so copy, all of these pages
