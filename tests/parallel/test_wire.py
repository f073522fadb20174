"""Ranks send each other plain values, and no pickles."""

import math
import os
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

from megatron_lite.api import parallel_groups
from megatron_lite.parallel.collectives import ALONE
from tests.ranks import FROM_SEED, Job, train

VALUES = [
    None,
    {1: (2, [3.5, True]), ("a", 0): {"tuple": [], "dict": ()}, "big": 2**70},
    [math.inf, -math.inf, math.nan, 0.1 + 0.2, " café \udcff "],
]


def _share_and_collect():
    own = VALUES[int(os.environ["RANK"])]
    with parallel_groups(device="cpu") as groups:
        return groups.host.all_gather_object(own), groups.host.gather_object(own)


def test_values_of_any_length_arrive_with_their_types():
    results = Job(3, _share_and_collect).wait().succeeded().results
    # By their text, since NaN equals nothing and True equals 1.
    assert repr(results) == repr([(VALUES, VALUES), (VALUES, []), (VALUES, [])])


def test_a_value_that_ranks_could_not_send_fails_in_one_process_too():
    with pytest.raises(TypeError):
        ALONE.all_gather_object([Path("run")])


def _watch_unpickling():
    """Python audits each name that a pickle loads. Plain data loads none, so torch's collectives
    of objects are watched as well."""
    seen = []

    def audit(event, arguments):
        if event == "pickle.find_class":
            seen.append(arguments)

    sys.addaudithook(audit)
    for name in dir(dist):
        if name.endswith(("_object", "_object_list")):
            setattr(dist, name, lambda *_, called=name, **__: seen.append(called))
    return lambda: seen


def test_no_rank_loads_a_pickle_while_it_trains_saves_and_resumes(tmp_path):
    flags = (
        f"{FROM_SEED} --optimizer muon --use-distributed-optimizer --log-straggler "
        f"--check-weight-hash-across-dp-replicas-interval 1 --exit-interval 1 "
        f"--data-cache-path {tmp_path} --save {tmp_path}/run --load {tmp_path}/run"
    )
    for step in (1, 2):
        run = train(flags, 2, before=_watch_unpickling).succeeded()
        assert list(run.losses) == [step]
        assert run.results == [[], []]
