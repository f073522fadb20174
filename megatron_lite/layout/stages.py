"""Which layers each pipeline stage holds."""

from dataclasses import dataclass
from itertools import accumulate

from megatron_lite.flags.flag import require_divisible
from megatron_lite.flags.parallel import ParallelConfig
from megatron_lite.messages import UserError


@dataclass(frozen=True)
class Chunk:
    """Layers that run back to back on one rank. The first chunk embeds; the last takes the loss."""

    layers: range
    is_first: bool = True
    is_last: bool = True


def split_layers(num_layers: int, config: ParallelConfig) -> list[list[Chunk]]:
    """The chunks of each stage. An interleaved pipeline deals them out in rounds."""
    stages = config.pipeline_model_parallel_size
    # The embedding and the loss may each take the place of a layer.
    before = int(config.account_for_embedding_in_pipeline_split)
    after = int(config.account_for_loss_in_pipeline_split)
    places = _places_of_stages(num_layers + before + after, config)
    rounds = _rounds(sum(places), config)
    if min(places) < rounds and rounds > 1:
        raise UserError(
            f"a stage of {min(places)} layers cannot be cut into {rounds} virtual stages; "
            f"use --num-virtual-stages-per-pipeline-rank {max(1, min(places))} or fewer stages"
        )
    counts = [(total + i) // rounds for i in range(rounds) for total in places]
    counts[0] -= before
    counts[-1] -= after
    chunks = [
        Chunk(range(end - count, end), index == 0, index == len(counts) - 1)
        for index, (count, end) in enumerate(zip(counts, accumulate(counts), strict=True))
    ]
    return [chunks[stage::stages] for stage in range(stages)]


def _rounds(places: int, config: ParallelConfig) -> int:
    stages, size = config.pipeline_model_parallel_size, config.num_layers_per_virtual_pipeline_stage
    if stages == 1:
        return 1
    if size is None:
        return config.num_virtual_stages_per_pipeline_rank or 1
    if places % stages:
        raise UserError(
            f"--num-layers-per-virtual-pipeline-stage needs equal stages, but {places} layers do "
            f"not divide by --pipeline-model-parallel-size {stages}; use "
            "--num-virtual-stages-per-pipeline-rank in its place"
        )
    require_divisible(
        "a stage's layer count", places // stages, "--num-layers-per-virtual-pipeline-stage", size
    )
    return places // stages // size


def _places_of_stages(num_layers: int, config: ParallelConfig) -> list[int]:
    stages = config.pipeline_model_parallel_size
    first, last = config.decoder_first_pipeline_num_layers, config.decoder_last_pipeline_num_layers
    head, tail = [] if first is None else [first], [] if last is None else [last]
    free_stages, free_layers = stages - len(head + tail), num_layers - sum(head + tail)
    if not (0 < free_stages <= free_layers or free_stages == free_layers == 0):
        fixed = f" with {' and '.join(map(str, head + tail))} at its ends" if head + tail else ""
        raise UserError(
            f"--num-layers {num_layers} cannot be split over --pipeline-model-parallel-size "
            f"{stages}{fixed}; each stage needs a layer and each layer a stage, so change that size"
            + (" or --decoder-{first,last}-pipeline-num-layers" if fixed else "")
        )
    counts = [free_layers // free_stages for _ in range(free_stages)]
    # Spare layers go to the inner stages first: the first stage holds the most microbatches, and
    # the last computes the loss.
    for index in range(free_layers - sum(counts)):
        counts[(free_stages - 2 - index) % free_stages] += 1
    return head + counts + tail
