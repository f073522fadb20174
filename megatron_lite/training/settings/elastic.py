"""Fitting a run to the ranks that an elastic job has at the moment.

The flags describe the job at its full size, with all of torchrun's MAX nodes. Whatever shapes the
loss curve is settled at that size, and so is the same at every start: a global batch that no flag
gives, a preset's rules, and the cyclic order. Only then are the layout and the microbatches fitted.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from megatron_lite.arguments.fit import check_fit
from megatron_lite.arguments.flags.parallel import SPLITS, ParallelConfig
from megatron_lite.arguments.layout import layout_of, ranks_per_replica
from megatron_lite.arguments.model_options import model_options
from megatron_lite.arguments.stages import split_layers
from megatron_lite.config.model_options import GLOBAL_BALANCE, MICROBATCH_BALANCE, RoutingOptions
from megatron_lite.config.parallel import ONE_F_ONE_B
from megatron_lite.messages import UserError, divisors_of, log
from megatron_lite.parallel.layout import Layout
from megatron_lite.training.settings.definition import Settings

# Small microbatches use a device badly, so a larger one may cost this much more work on each rank.
TOLERATED_PADDING = 1.125


def with_load_from_save(given: dict[str, Any]) -> dict[str, Any]:
    """Have a command with no --load go on from its --save, since each change starts it again."""
    if "save" not in given or "load" in given or given.get("skip_train"):
        return given
    return given | {"load": given["save"]}


def layout_within(parallel: ParallelConfig, ranks: int) -> Layout:
    """The layout with as many whole replicas of the model as `ranks` can hold.

    It has no HSDP instances, which `fit_to_ranks` chooses.
    """
    replica = ranks_per_replica(parallel)
    world_size = ranks // replica * replica
    parallel = replace(parallel, num_distributed_optimizer_instances=1)
    return layout_of(parallel, world_size or ranks)  # which refuses too few for one replica


def fit_to_ranks(full: Settings, ranks: int) -> Settings:
    """Fit the settings of an elastic job at its full size to `ranks`, and say what was chosen.

    The layout may have fewer ranks than that. The others are spares.
    """
    _require_way_back(full)
    parallel = full.parallel
    if ranks < ranks_per_replica(parallel):
        parallel = max(_smaller_replicas(full, ranks), key=_sharding)
    layout = layout_within(parallel, ranks)
    instances = _instances_for(full, layout)
    parallel = replace(parallel, num_distributed_optimizer_instances=instances)
    layout = layout_of(parallel, layout.world_size)

    training = replace(
        full.training,
        micro_batch_size=_micro_batch_size_for(full, layout),
        data_ranks=layout.data,
        full_size=(full.training.micro_batch_size, full.training.data_ranks),
    )
    architecture = full.architecture
    stages = split_layers(architecture.num_layers, parallel.pipeline, architecture.mtp_num_layers)
    fitted = replace(full, parallel=parallel, layout=layout, stages=stages, training=training)
    log.info("%s", _describe_choice(full, fitted, ranks))
    _warn_of_changes(full, fitted)
    return fitted


def _require_way_back(settings: Settings) -> None:
    """Refuse flags with which the run could not go on after a change of its nodes."""
    if settings.training.skip_train:
        return
    restarts = "an elastic job starts again when a node leaves or joins"
    if settings.awaits_timing:
        raise UserError(
            f"{restarts}, so --train-minutes cannot time it; give --num-layers in its place"
        )
    if not settings.saves:
        log.warning("%s, and with no --save it does so from its first step", restarts)
    elif not settings.checkpoint.save:
        raise UserError(f"{restarts}, from its last checkpoint; give a --save that all nodes reach")
    elif settings.checkpoint.no_save_optim:
        raise UserError(f"{restarts}, and needs the optimizer's states; remove --no-save-optim")


# The layout


def _smaller_replicas(full: Settings, ranks: int) -> Iterator[ParallelConfig]:
    """Yield each choice of parallel sizes, none above its flag, that suits the model and ranks."""
    asked = full.parallel
    architecture = full.architecture
    choices = product(
        divisors_of(asked.tensor_model_parallel_size),
        divisors_of(asked.context_parallel_size),
        range(1, asked.pipeline_model_parallel_size + 1),
        divisors_of(asked.expert_model_parallel_size),
        divisors_of(asked.expert_tensor_parallel_size) or [0],  # 0 for a dense model
    )
    for tensor, context, stages, expert, expert_tensor in choices:
        parallel = replace(
            _with_stages(asked, stages),
            tensor_model_parallel_size=tensor,
            context_parallel_size=context,
            expert_model_parallel_size=expert,
            expert_tensor_parallel_size=expert_tensor,
        )
        if ranks_per_replica(parallel) > ranks:
            continue
        try:
            check_fit(architecture, parallel, full.training.seq_length)
            split_layers(architecture.num_layers, parallel.pipeline, architecture.mtp_num_layers)
        except UserError:
            continue
        yield parallel


def _with_stages(asked: ParallelConfig, stages: int) -> ParallelConfig:
    """The flags with this many pipeline stages. Another number than theirs gets an even split."""
    if stages == asked.pipeline_model_parallel_size:
        return asked
    even_split = {name: getattr(ParallelConfig, name) for name in SPLITS}
    return replace(
        asked,
        pipeline_model_parallel_size=stages,
        pipeline_schedule=ONE_F_ONE_B,
        pattern_chunks=(),
        **even_split,
    )


def _sharding(parallel: ParallelConfig) -> tuple[int, int, int]:
    """Among how many ranks the experts, the other weights and a sample's activations are split."""
    tensor = parallel.tensor_model_parallel_size
    stages = parallel.pipeline_model_parallel_size
    experts = parallel.expert_model_parallel_size * parallel.expert_tensor_parallel_size
    return experts * stages, tensor * stages, tensor * parallel.context_parallel_size


def _instances_for(full: Settings, layout: Layout) -> int:
    """The most HSDP instances of which each still shards over as many ranks as at full size."""
    asked = full.parallel.num_distributed_optimizer_instances
    fewest_shards = math.ceil(full.layout.span("replicas").size / asked)
    replicas = layout.span("replicas").size
    most = min(asked, max(1, replicas // fewest_shards))
    return max(count for count in divisors_of(replicas) if count <= most)


# The microbatches


def _micro_batch_size_for(full: Settings, layout: Layout) -> int:
    """The largest microbatch that needs little padding, and no more memory than the flag's."""
    training = full.training
    if _loss_depends_on_microbatches(full):
        return training.micro_batch_size

    # A rank holds more of each sample if fewer ranks share it.
    largest = max(1, training.micro_batch_size * _slices(layout) // _slices(full.layout))
    sizes = [size for size in divisors_of(training.batch_divisor) if size <= largest]

    def samples_on_a_rank(size: int) -> int:
        return size * math.ceil(training.global_batch_size / (size * layout.data))

    tolerated = TOLERATED_PADDING * samples_on_a_rank(1)
    return max(size for size in sizes if samples_on_a_rank(size) <= tolerated)


def _loss_depends_on_microbatches(settings: Settings) -> bool:
    """Whether another microbatch size would give another gradient, or with a recipe might."""
    routing = _routing_of(settings)
    training = settings.training
    return (
        not {MICROBATCH_BALANCE, GLOBAL_BALANCE}.isdisjoint(dict(routing.losses))
        or routing.capacity_factor is not None
        or (training.mtp_depths > 0 and training.mtp_loss_mean == "microbatch")
        or settings.recipe.runs_in_blocks
    )


def _routing_of(settings: Settings) -> RoutingOptions:
    """The routers' options, which are all off in a model with no experts."""
    if not settings.architecture.num_experts:
        return RoutingOptions()
    return model_options(settings.model).routing


# Saying what was chosen


def _describe_choice(full: Settings, fitted: Settings, ranks: int) -> str:
    """The line on the job's ranks and microbatches. The run's summary gives the layout."""
    training = fitted.training
    batch_size = training.global_batch_size
    parts = [
        f"elastic job: training on {fitted.layout.world_size} of {full.layout.world_size} ranks",
        f"the global batch stays {batch_size}, in microbatches of {training.micro_batch_size}",
    ]
    padding = training.padded(batch_size) - batch_size
    if padding:
        parts.append(f"padding with no weight fills it up to {batch_size + padding}")
    spares = ranks - fitted.layout.world_size
    if spares:
        replica = ranks_per_replica(fitted.parallel)
        parts.append(f"a replica of the model takes {replica} ranks, which leaves {spares} spare")
    return "; ".join(parts)


def _warn_of_changes(full: Settings, fitted: Settings) -> None:
    """Warn of more memory on each rank, and of the terms of the loss that no fitting can keep."""
    replica = ranks_per_replica(full.parallel)
    if fitted.layout.world_size < replica:
        log.warning(
            "the parallel sizes need %d ranks, so they are lowered, and each rank needs more "
            "memory; to wait for more nodes instead, raise the MIN of --nnodes",
            replica,
        )
    routing = _routing_of(full)
    if GLOBAL_BALANCE in dict(routing.losses) and fitted.layout.data != full.layout.data:
        log.warning(
            "global_aux_loss counts the tokens of all data ranks so far, so its value differs a "
            "little from that at full size; aux_loss and seq_aux_loss do not"
        )
    if routing.capacity_factor is not None and _slices(fitted.layout) != _slices(full.layout):
        log.warning(
            "--moe-expert-capacity-factor applies to one rank's slice of a microbatch, so it drops "
            "other tokens than at full size"
        )


def _slices(layout: Layout) -> int:
    """The ranks among which a microbatch's activations are split, within a pipeline stage."""
    return layout.tensor * layout.context
