"""Which layers each pipeline stage holds."""

import re
from itertools import accumulate

from megatron_lite import limits
from megatron_lite.arguments.flags.parallel import ParallelConfig
from megatron_lite.config.parallel import ZERO_BUBBLE_V
from megatron_lite.messages import UserError, require_divisible
from megatron_lite.parallel.pipeline.stages import Chunk, stages_by_depth

LAYOUT = "--pipeline-model-parallel-layout"


def split_layers(num_layers: int, config: ParallelConfig, mtp_layers: int = 0) -> list[list[Chunk]]:
    """The chunks of each stage."""
    stages = config.pipeline_model_parallel_size
    if config.pipeline_model_parallel_layout and stages > 1:
        counts = _counts_of_layout(config.pipeline_model_parallel_layout, num_layers, mtp_layers)
        if len(counts) % stages:
            raise UserError(
                f"{LAYOUT} has {len(counts)} chunks; give as many to each of {stages} stages"
            )
    else:
        counts = _even_counts(num_layers, config)
    holders = stages_by_depth(stages, len(counts) // stages, config.schedule)
    if len(holders) != len(counts):
        raise UserError(f"zero-bubble-v has 2 chunks a stage; give {LAYOUT} {len(holders)} chunks")
    split: list[list[Chunk]] = [[] for _ in range(stages)]
    for depth, end in enumerate(accumulate(counts)):
        chunk = Chunk(range(end - counts[depth], end), depth == 0, depth == len(counts) - 1)
        split[holders[depth]].append(chunk)
    for stage, chunks in enumerate(split):
        if not any(chunk.layers or chunk.is_first or chunk.is_last for chunk in chunks):
            raise UserError(
                f"stage {stage} would hold nothing, since any m runs with the loss; "
                f"give it a t in {LAYOUT}"
            )
    return split


def _counts_of_layout(layout: str, num_layers: int, mtp_layers: int) -> list[int]:
    """Megatron's notation: | ends a chunk, *N repeats a letter or a bracket."""
    text, length = "", 0
    for group, letter, times in re.findall(
        r"(?:\(([^()]*)\)|(.))(?:\*(\d{1,9}))?", re.sub(r"[\s,'\"]", "", layout)
    ):
        length += len(group + letter) * int(times or 1)
        if length > 4 * limits.LAYERS:
            raise UserError(f"{LAYOUT} has over {4 * limits.LAYERS:,} parts; repeat them less")
        text += (group + letter) * int(times or 1)
    if not re.fullmatch(r"E[t|]*(m[m|]*)?L", text):
        raise UserError(
            f"{LAYOUT} {layout:.80} is not E, then t for each layer, m for each of MTP, and L, "
            "with | between chunks; write it in quotes, as in 'Et*3|(tt|)*2tL'"
        )
    for letter, name, count in (("t", "num", num_layers), ("m", "mtp-num", mtp_layers)):
        if text.count(letter) != count:
            raise UserError(
                f"{LAYOUT} has {text.count(letter)} of {letter}, but --{name}-layers is {count}; "
                "change one of them"
            )
    return [chunk.count("t") for chunk in text.split("|")]


def _even_counts(num_layers: int, config: ParallelConfig) -> list[int]:
    # The embedding and the loss may each take the place of a layer.
    before = int(config.account_for_embedding_in_pipeline_split)
    after = int(config.account_for_loss_in_pipeline_split)
    places = _places_of_stages(num_layers + before + after, config)
    rounds, is_v = _rounds(sum(places), config), config.schedule == ZERO_BUBBLE_V
    is_asked = (
        config.num_layers_per_virtual_pipeline_stage or config.num_virtual_stages_per_pipeline_rank
    )
    if is_v and is_asked and rounds != 2:
        raise UserError(
            f"zero-bubble-v has 2 virtual stages, not {rounds}; remove the flag for those"
        )
    if min(places) < rounds and rounds > 1:
        raise UserError(
            f"a stage of {min(places)} layers cannot be cut into {rounds} virtual stages; "
            f"use --num-virtual-stages-per-pipeline-rank {max(1, min(places))} or fewer stages"
        )
    rounds = 2 if is_v else rounds
    holders = stages_by_depth(len(places), rounds, config.schedule)
    counts = [(places[n] + depth // len(places)) // rounds for depth, n in enumerate(holders)]
    counts[0] -= before
    counts[-1] -= after
    if counts[0] < 0:
        raise UserError(
            f"the first chunk has no room to count the embedding as a layer; use {LAYOUT}"
        )
    return counts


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
