"""Where each rank stands: tensor ranks vary fastest, then context, data and pipeline.

For the experts, a stage's ranks are cut a second time: expert tensor, expert, expert data.
"""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    tensor: int = 1
    context: int = 1
    data: int = 1
    pipeline: int = 1
    expert: int = 1
    expert_tensor: int = 0  # 0 for a model without experts
    instances: int = 1  # groups of replicas, each with all of the optimizer's states between them

    @property
    def world_size(self) -> int:
        return self.tensor * self.context * self.data * self.pipeline

    def groups(self, axis: str) -> list[tuple[int, ...]]:
        """Every set of ranks that differ only along `axis`.

        "replicas" joins context and data: those ranks hold the same weights. "experts" joins expert
        tensor and expert: those hold one set of experts between them. "ends" pairs a pipeline's
        first stage with its last, and leaves each other stage alone. Replicas of either kind are
        cut again, "within" and "across" the optimizer's instances.
        """
        if axis == "ends":
            stages = self.groups("pipeline")
            ends = [tuple(sorted({ranks[0], ranks[-1]})) for ranks in stages]
            return ends + [(rank,) for ranks in stages for rank in ranks[1:-1]]
        stride, size = self.span(axis)
        firsts = [rank for rank in range(self.world_size) if rank // stride % size == 0]
        return [tuple(range(first, first + size * stride, stride)) for first in firsts]

    def span(self, axis: str) -> tuple[int, int]:
        """The distance between neighbouring ranks of a group, and their number."""
        if " " in axis:
            side, replicas = axis.split()
            stride, size = self.span(replicas)
            within = size // math.gcd(size, self.instances)
            return (stride, within) if side == "within" else (stride * within, size // within)
        stage, experts = self.world_size // self.pipeline, self.expert * self.expert_tensor
        return {
            "tensor": (1, self.tensor),
            "context": (self.tensor, self.context),
            "replicas": (self.tensor, self.context * self.data),
            "experts": (1, experts or 1),
            "expert_replicas": (experts, stage // experts) if experts else (1, 1),
            "stage": (1, stage),
            "pipeline": (stage, self.pipeline),
            "world": (1, self.world_size),
        }[axis]
