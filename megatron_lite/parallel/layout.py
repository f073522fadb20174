"""The mapping of ranks to parallel groups, as pure functions.

Tensor ranks vary fastest, then context, data and pipeline ranks. For the experts, the ranks of a
pipeline stage are divided a second time: expert tensor ranks fastest, then expert and expert data.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple


class AxisSpan(NamedTuple):
    """The shape of an axis's groups: the distance between neighbouring ranks, and their number."""

    stride: int
    size: int


@dataclass(frozen=True)
class Layout:
    """The size of each kind of parallelism in a job, and the groups of ranks that follow.

    | Axis | A group's ranks |
    |---|---|
    | tensor, context, pipeline | differ only in that coordinate |
    | replicas | hold the same dense weights: context and data ranks |
    | experts | hold one set of experts between them: expert tensor and expert ranks |
    | expert_replicas | hold the same experts' weights |
    | stage | hold the same layers |
    | ends | are a pipeline's first and last stage; each other stage is alone |
    | world | are all ranks |
    | within A | shard the optimizer's states among themselves, for a replica axis A |
    | across A | hold the same shard of those states |

    The last two are the shard and replicate groups of hybrid sharded data parallelism (HSDP):
    Zhao et al., "PyTorch FSDP: Experiences on Scaling Fully Sharded Data Parallel",
    https://arxiv.org/abs/2304.11277
    """

    tensor: int = 1
    context: int = 1
    data: int = 1
    pipeline: int = 1
    expert: int = 1
    expert_tensor: int = 0  # 0 for a model without experts
    instances: int = 1  # HSDP: the number of complete copies of the optimizer's states

    @property
    def world_size(self) -> int:
        return self.tensor * self.context * self.data * self.pipeline

    def groups(self, axis: str) -> list[tuple[int, ...]]:
        """Return the ranks of every group of `axis`. Each rank of the job is in exactly one."""
        if axis == "ends":
            pipelines = self.groups("pipeline")
            ends = [tuple(sorted({ranks[0], ranks[-1]})) for ranks in pipelines]
            middles = [(rank,) for ranks in pipelines for rank in ranks[1:-1]]
            return ends + middles
        stride, size = self.span(axis)
        firsts = [rank for rank in range(self.world_size) if rank // stride % size == 0]
        return [tuple(range(first, first + size * stride, stride)) for first in firsts]

    def span(self, axis: str) -> AxisSpan:
        """Return the stride and size of the groups of `axis`, which may be any but "ends"."""
        if " " in axis:
            side, replicas = axis.split()
            return self._hsdp_span(side, replicas)
        return self._spans[axis]

    @cached_property
    def _spans(self) -> dict[str, AxisSpan]:
        stage = self.world_size // self.pipeline
        experts = self.expert * self.expert_tensor
        spans = {
            "tensor": (1, self.tensor),
            "context": (self.tensor, self.context),
            "replicas": (self.tensor, self.context * self.data),
            "experts": (1, max(experts, 1)),
            "expert_replicas": (experts, stage // experts) if experts else (1, 1),
            "stage": (1, stage),
            "pipeline": (stage, self.pipeline),
            "world": (1, self.world_size),
        }
        return {axis: AxisSpan(*span) for axis, span in spans.items()}

    def _hsdp_span(self, side: str, replicas: str) -> AxisSpan:
        """Return the span of the groups "within" or "across" the instances of a replica axis."""
        stride, size = self.span(replicas)
        instances = math.gcd(size, self.instances)  # experts may have too few replicas for all
        shards = size // instances
        if side == "within":
            return AxisSpan(stride, shards)
        return AxisSpan(stride * shards, instances)
