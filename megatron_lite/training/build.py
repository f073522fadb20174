"""This rank's model and optimizer, with room for their values."""

import torch

from megatron_lite.model.gpt import GPTModel
from megatron_lite.optim.optimizer import DistributedAdam
from megatron_lite.parallel.groups import Groups
from megatron_lite.settings import Settings
from megatron_lite.state.store import DataParallel


def build_model(settings: Settings, groups: Groups) -> tuple[GPTModel, DistributedAdam]:
    parallel, precision = settings.parallel, settings.precision
    chunks = settings.stages[groups.pipeline.index]
    model = GPTModel(
        settings.architecture, settings.model, groups, chunks, parallel.sequence_parallel
    )
    data = DataParallel(
        model,
        list(model.blocks.values()),
        groups,
        getattr(torch, precision.name),
        distributed=parallel.use_distributed_optimizer,
        overlap=parallel.overlap,
        reduce_dtype=torch.bfloat16 if precision.reduces_in_bf16 else torch.float32,
    )
    return model, DistributedAdam(data, settings.adam)
