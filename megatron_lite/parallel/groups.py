"""The groups that one rank belongs to, one for each axis of the layout."""

from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist

from megatron_lite.parallel.collectives import ALONE, Group, new_handle
from megatron_lite.parallel.layout import Layout

WAITS_FOR_RANKS = True  # for the supervisor, which tells a rank that waits from one that hangs
CPU = torch.device("cpu")
AXES = ("tensor", "context", "replicas", "experts", "expert_replicas", "pipeline", "ends", "world")
REPLICA_AXES = ("replicas", "expert_replicas")


@dataclass(frozen=True)
class Groups:
    """With no arguments, a single process on the CPU."""

    tensor: Group = ALONE
    context: Group = ALONE
    replicas: Group = ALONE  # context and data ranks: the same weights
    pipeline: Group = ALONE
    ends: Group = ALONE  # the first and last stage, for tied embeddings
    world: Group = ALONE
    host: Group = ALONE  # the world again, on gloo, for values on the CPU
    device: torch.device = CPU
    sequence_parallel: bool = False
    experts: Group = ALONE  # they hold one set of experts between them
    expert_replicas: Group = ALONE  # they hold the same part of a set
    expert_shards: int = 1  # neighbours in `experts` that share each expert
    stage: Group = ALONE  # all that hold the same layers
    instances: dict[str, Group] = field(default_factory=dict, compare=False)  # if there are several

    def within_instance(self, replicas: str) -> Group:
        """Those of the replicas that shard the optimizer's states among themselves."""
        return self.instances.get(f"within {replicas}") or getattr(self, replicas)

    def across_instances(self, replicas: str) -> Group:
        """Those that hold the same shard."""
        return self.instances.get(f"across {replicas}", ALONE)

    def connected(self) -> list[Group]:
        """The groups that have a handle, each once, though one may serve two axes."""
        every = [getattr(self, axis) for axis in (*AXES, "host", "stage")]
        every.extend(self.instances.values())
        with_handle = [group for group in every if group.handle is not None]
        return list(dict.fromkeys(with_handle))

    @property
    def sequence_slices(self) -> int:
        """Into how many a sequence is cut, between blocks."""
        return self.context.size * (self.tensor.size if self.sequence_parallel else 1)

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
        """The mean over the ranks that hold the same weights."""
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
    """Called by every rank, once `torch.distributed` is up; a single process needs none of that."""
    if not dist.is_initialized():
        return Groups(device=device)

    def join(axis: str, backend: str) -> Group:
        mine = Group((dist.get_rank(),))
        is_unused = "expert" in axis and not layout.expert_tensor
        for ranks in layout.groups(axis):  # every rank creates every group, in one order
            if len(ranks) > 1 or not (skip_lone_groups or is_unused):
                handle = new_handle(ranks, backend, timeout, device)
                if dist.get_rank() in ranks:
                    mine = Group(ranks, ranks.index(dist.get_rank()), handle, backend == "gloo")
        return mine

    groups, host = {axis: join(axis, backend) for axis in AXES}, join("world", "gloo")
    # Never the replicas' group, where a router's counts would queue behind the weights' gathers.
    alike = (x for x in ("world", "tensor") if layout.span(x) == layout.span("stage"))
    groups["stage"] = groups.get(next(alike, "")) or join("stage", backend)
    cuts = [f"{side} {axis}" for axis in REPLICA_AXES for side in ("within", "across")]
    instances = {axis: join(axis, backend) for axis in cuts if layout.instances > 1}
    # NCCL needs all of a group's ranks in its first call, which an exchange does not have.
    groups["pipeline"].all_reduce(torch.zeros(1, device=device)).wait()
    sequence_parallel = sequence_parallel and layout.tensor > 1
    return Groups(
        **groups, host=host, device=device, sequence_parallel=sequence_parallel,
        expert_shards=layout.expert_tensor or 1, instances=instances,
    )  # fmt: skip


def groups_without_ranks(
    layout: Layout, sequence_parallel: bool = False, device: str = "meta"
) -> Groups:
    """The first rank's, for planning: they have the sizes that shape a block, and no peers."""
    tensor, context, experts = (
        Group(tuple(range(layout.span(axis)[1]))) for axis in ("tensor", "context", "experts")
    )
    return Groups(
        tensor, context, experts=experts, expert_shards=layout.expert_tensor or 1,
        device=torch.device(device), sequence_parallel=sequence_parallel and layout.tensor > 1,
    )  # fmt: skip
