"""A run's settings as the planner's `Workload`. This needs torch, which reading them does not."""

import torch

from megatron_lite.planning.workload import Workload
from megatron_lite.training.settings.definition import Settings


def workload_of(settings: Settings, device: torch.device) -> Workload:
    """Describe a run to the planner, which estimates its memory and its time."""
    return Workload(
        architecture=settings.architecture,
        model=settings.model,
        parallel=settings.parallel,
        training=settings.training,
        precision=settings.precision,
        layout=settings.layout,
        device=device,
        recipe=settings.recipe,
        optimizer=settings.optimizer,
    )
