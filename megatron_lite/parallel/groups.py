"""The process groups that one rank belongs to, one for each axis of the parallel layout."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist

from megatron_lite.parallel.collectives import ALONE, Group, Observer, new_handle
from megatron_lite.parallel.labels import label_of
from megatron_lite.parallel.layout import Layout

WAITS_FOR_RANKS = True  # for the supervisor, which tells a rank that waits from one that hangs
CPU = torch.device("cpu")
AXES = ("tensor", "context", "replicas", "experts", "expert_replicas", "pipeline", "ends", "world")
LABELLED_AXES = ("tensor", "context", "replicas", "experts")  # those that compiled graphs name
REPLICA_AXES = ("replicas", "expert_replicas")  # data parallelism, of dense weights and of experts


@dataclass(frozen=True)
class Groups:
    """This rank's process groups and its device. The default is a single process on the CPU."""

    tensor: Group = ALONE
    context: Group = ALONE
    replicas: Group = ALONE  # context and data ranks, which hold the same weights
    pipeline: Group = ALONE
    ends: Group = ALONE  # the first and last pipeline stage, for tied embeddings
    world: Group = ALONE
    host: Group = ALONE  # the world again, on gloo, for values on the CPU
    device: torch.device = CPU
    sequence_parallel: bool = False
    experts: Group = ALONE  # expert and expert tensor ranks, which hold one set of experts
    expert_replicas: Group = ALONE  # ranks that hold the same experts' weights
    expert_shards: int = 1  # the expert tensor size: neighbours in `experts` split each expert
    stage: Group = ALONE  # all ranks that hold the same layers
    # HSDP's groups, such as "within replicas". Empty with one instance of the optimizer.
    instances: dict[str, Group] = field(default_factory=dict, compare=False)

    def within_instance(self, replicas: str) -> Group:
        """The ranks of a replica axis among which ZeRO shards: HSDP's shard group."""
        return self.instances.get(f"within {replicas}", getattr(self, replicas))

    def across_instances(self, replicas: str) -> Group:
        """The ranks of a replica axis that hold the same ZeRO shard: HSDP's replicate group."""
        return self.instances.get(f"across {replicas}", ALONE)

    def connected(self) -> list[Group]:
        """The groups that can communicate, each listed once, though one may serve two axes."""
        groups = [getattr(self, axis) for axis in (*AXES, "host", "stage")]
        groups.extend(self.instances.values())
        with_handle = [group for group in groups if group.handle is not None]
        return list(dict.fromkeys(with_handle))

    @contextlib.contextmanager
    def observed_by(self, observer: Observer) -> Iterator[None]:
        """Show `observer` the transfers that start in any of these groups during the context."""
        groups = self.connected()
        for group in groups:
            group.observers.append(observer)
        try:
            yield
        finally:
            for group in groups:
                group.observers.remove(observer)

    @property
    def sequence_slices(self) -> int:
        """The number of ranks among which a sequence is split, between blocks."""
        if self.sequence_parallel:
            return self.context.size * self.tensor.size
        return self.context.size

    @property
    def rank(self) -> int:
        return self.world.index

    @property
    def tensor_rank(self) -> int:
        return self.tensor.index

    @property
    def tensor_size(self) -> int:
        return self.tensor.size

    @property
    def data_rank(self) -> int:
        return self.replicas.index // self.context.size

    @property
    def data_size(self) -> int:
        return self.replicas.size // self.context.size

    def average(self, value: torch.Tensor) -> torch.Tensor:
        """Return the mean of `value` over the ranks that hold the same weights, in fp32."""
        total = value.detach().to(self.device, torch.float32, copy=True).contiguous()
        self.replicas.all_reduce(total).wait()
        return total / self.replicas.size


def make_groups(
    layout: Layout,
    device: torch.device,
    backend: str,
    timeout: timedelta = timedelta(minutes=10),
    *,
    sequence_parallel: bool = False,
    skip_lone_groups: bool = True,
) -> Groups:
    """Create the process groups of `layout`, and return those that this rank belongs to.

    Every rank calls this once `torch.distributed` is up. A single process needs no such set-up.
    Without `skip_lone_groups`, a group of one rank gets a handle too, to test NCCL on one GPU.
    """
    if not dist.is_initialized():
        return Groups(device=device)
    rank = dist.get_rank()

    def join(axis: str, backend: str = backend) -> Group:
        is_unused = "expert" in axis and not layout.expert_tensor
        joined = Group((rank,))
        for ranks in layout.groups(axis):  # every rank creates every group, in one order
            if len(ranks) == 1 and (skip_lone_groups or is_unused):
                continue
            handle = new_handle(ranks, backend, timeout, device)
            if rank in ranks:
                joined = Group(ranks, ranks.index(rank), handle, backend == "gloo")
        return joined

    groups = {axis: join(axis) for axis in AXES}
    host = join("world", "gloo")
    for axis in LABELLED_AXES:  # in one order on all ranks, whichever layers each goes on to build
        label_of(groups[axis])

    # The stage reuses a group of the same ranks. But never the replicas' group, where a router's
    # counts would queue behind the all-gathers of the weights.
    if layout.span("stage") == layout.span("world"):
        groups["stage"] = groups["world"]
    elif layout.span("stage") == layout.span("tensor"):
        groups["stage"] = groups["tensor"]
    else:
        groups["stage"] = join("stage")

    instances = {}
    if layout.instances > 1:
        for replicas in REPLICA_AXES:
            for axis in (f"within {replicas}", f"across {replicas}"):
                instances[axis] = join(axis)

    # NCCL needs all of a group's ranks in its first call, which a pipeline's message does not have.
    groups["pipeline"].all_reduce(torch.zeros(1, device=device)).wait()
    return Groups(
        **groups,
        host=host,
        device=device,
        sequence_parallel=sequence_parallel and layout.tensor > 1,
        expert_shards=max(layout.expert_tensor, 1),
        instances=instances,
    )


def groups_without_ranks(
    layout: Layout, sequence_parallel: bool = False, device: str = "meta"
) -> Groups:
    """Return stand-ins for rank 0's groups, for planning: they have sizes and cannot communicate.

    Only the axes that shape a block get their size.
    """

    def stand_in(axis: str) -> Group:
        return Group(tuple(range(layout.span(axis).size)))

    return Groups(
        tensor=stand_in("tensor"),
        context=stand_in("context"),
        experts=stand_in("experts"),
        expert_shards=max(layout.expert_tensor, 1),
        device=torch.device(device),
        sequence_parallel=sequence_parallel and layout.tensor > 1,
    )
