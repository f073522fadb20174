"""f and g on real ranks, and the names by which operators find their regions."""

import pytest
import torch
import torch.distributed as dist

from megatron_lite.api import parallel_groups
from megatron_lite.parallel import labels
from megatron_lite.parallel.collectives import Group
from megatron_lite.parallel.tensor import region as region_module
from megatron_lite.parallel.tensor.region import TensorRegion, f, g
from tests.ranks import Job

ROWS = [(0, 1), (2, 3)]
COLUMNS = [(0, 2), (1, 3)]


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(region_module, "_REGIONS", dict(region_module._REGIONS))
    monkeypatch.setattr(labels, "_GROUPS_BY_LABEL", dict(labels._GROUPS_BY_LABEL))


def _own_group(all_ranks):
    rank = dist.get_rank()
    handles = {ranks: dist.new_group(list(ranks)) for ranks in all_ranks}
    [own] = [ranks for ranks in all_ranks if rank in ranks]
    return Group(own, own.index(rank), handles[own], is_gloo=True)


def _sum_over_a_row_and_a_column():
    """Each region's name, g of 10 ** rank, and the gradient that f gives for that value."""
    results = []
    with parallel_groups(device="cpu") as groups:
        regions = [TensorRegion(_own_group(ROWS)), TensorRegion(_own_group(COLUMNS))]
        value = torch.tensor([10.0**groups.rank])
        for region in regions:
            x = torch.zeros(1, requires_grad=True)
            f(x, region).backward(value)
            results.append((region.name, g(value, region).item(), x.grad.item()))
    return results


def test_two_regions_of_one_size_use_their_own_groups_under_names_that_all_ranks_share():
    results = Job(4, _sum_over_a_row_and_a_column).wait().succeeded().results
    rows, columns = zip(*results, strict=True)
    for by_rank, expected in ((rows, (11, 11, 1100, 1100)), (columns, (101, 1010, 101, 1010))):
        names, sums, gradients = zip(*by_rank, strict=True)
        assert len(set(names)) == 1
        assert sums == gradients == expected


def test_layers_on_one_group_share_a_name_and_so_a_compiled_graph():
    group = Group((0, 1), handle=object())
    assert TensorRegion(group).name == TensorRegion(group).name
    assert TensorRegion(group).name != TensorRegion(group, sequence_parallel=True).name


def test_a_group_without_peers_does_not_displace_a_live_one():
    live = TensorRegion(Group((0, 1), handle=object()))
    TensorRegion(Group((0, 1)))
    assert TensorRegion.named(live.name) is live


def test_a_later_run_takes_over_the_name_of_a_closed_group():
    earlier = TensorRegion(Group((0, 1), handle=object()))
    object.__setattr__(earlier.group, "handle", None)  # as the end of a run does
    later = TensorRegion(Group((0, 1), handle=object()))
    assert later.name == earlier.name
    assert TensorRegion.named(later.name) is later
