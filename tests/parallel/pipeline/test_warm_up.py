import os
import time
from functools import partial

import pytest
import torch.distributed as dist

from megatron_lite.training import setup
from tests.faults import at_each_block, replace
from tests.models import TINY
from tests.ranks import train

FLAGS = f"{TINY} --num-layers 3 --global-batch-size 6 --pipeline-model-parallel-size 3"


def _compile_by_meeting_the_other_stages(late_seconds):
    """A stand-in for the compiler, which ends only once every stage has begun."""
    replace(setup, "set_compilation", lambda _: None)
    calls = []

    def first():
        calls.append(None)
        if len(calls) > 1:
            return
        store = dist.distributed_c10d._get_default_store()
        store.add("compiling", 1)
        deadline = time.monotonic() + 60
        while store.add("compiling", 0) < 3:
            assert time.monotonic() < deadline, "the stages compile in turn"
            time.sleep(0.01)
        time.sleep(late_seconds * (os.environ["RANK"] == "1"))

    at_each_block(first)


def test_all_stages_compile_at_once_with_patience_and_the_curve_is_unchanged():
    before = partial(_compile_by_meeting_the_other_stages, 10)
    run = train(f"{FLAGS} --distributed-timeout-minutes 0.15", 3, compiled=True, before=before)
    assert run.succeeded().losses == pytest.approx(train(FLAGS, 3).succeeded().losses, abs=0)
