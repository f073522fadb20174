"""Splitting the model's layers among pipeline stages, as the flags ask.

The layers are cut into chunks, which Megatron calls virtual stages. A stage holds one chunk, or
several in an interleaved or V-shaped schedule. A chunk's depth is its place in the model, from 0.
"""

import re

from megatron_lite import limits
from megatron_lite.arguments.flags.hybrid import PATTERN
from megatron_lite.arguments.flags.parallel import PipelineSplit
from megatron_lite.config.parallel import ZERO_BUBBLE_V
from megatron_lite.messages import UserError, require_divisible
from megatron_lite.parallel.pipeline.stages import Chunk, stages_by_depth

LAYOUT = "--pipeline-model-parallel-layout"

# One term of a layout: a group in brackets or one character, and then maybe *N.
_LAYOUT_TERM = re.compile(r"(?:\((?P<group>[^()]*)\)|(?P<letter>.))(?:\*(?P<repeats>\d{1,9}))?")
_LONGEST_LAYOUT = 4 * limits.LAYERS


def split_layers(num_layers: int, split: PipelineSplit, mtp_layers: int = 0) -> list[list[Chunk]]:
    """Assign the model's layers to pipeline stages. Returns the chunks of each stage."""
    if split.pattern_chunks and split.stages > 1:
        sizes = list(split.pattern_chunks)
        _check_chunk_count(PATTERN, len(sizes), split)
    elif split.layout and split.stages > 1:
        sizes = _chunk_sizes_of_layout(split.layout, num_layers, mtp_layers)
        _check_chunk_count(LAYOUT, len(sizes), split)
    else:
        sizes = _even_chunk_sizes(num_layers, split)

    stage_at_depth = stages_by_depth(split.stages, len(sizes) // split.stages, split.schedule)
    stages: list[list[Chunk]] = [[] for _ in range(split.stages)]
    first_layer = 0
    for depth, size in enumerate(sizes):
        chunk = Chunk(
            layers=range(first_layer, first_layer + size),
            is_first=depth == 0,
            is_last=depth == len(sizes) - 1,
        )
        stages[stage_at_depth[depth]].append(chunk)
        first_layer += size
    _refuse_empty_stages(stages, split)
    return stages


def _refuse_empty_stages(stages: list[list[Chunk]], split: PipelineSplit) -> None:
    """Refuse a split in which a stage has neither a layer, nor the embedding, nor the loss."""
    for stage, chunks in enumerate(stages):
        if any(chunk.layers or chunk.is_first or chunk.is_last for chunk in chunks):
            continue
        if split.pattern_chunks:
            raise UserError(f"stage {stage} would hold nothing; give it a layer in {PATTERN}")
        raise UserError(
            f"stage {stage} would hold nothing, since any m runs with the loss; "
            f"give it a t in {LAYOUT}"
        )


# An explicit layout


def _chunk_sizes_of_layout(layout: str, num_layers: int, mtp_layers: int) -> list[int]:
    """The number of layers in each chunk of a layout in Megatron's notation, such as `Ett|ttL`.

    E is the embedding, t a transformer layer, m a multi-token prediction (MTP) block and L the
    loss. A | ends a chunk.
    """
    letters = _expand_layout(layout)
    if not re.fullmatch(r"E[t|]*(m[m|]*)?L", letters):
        raise UserError(
            f"{LAYOUT} {layout:.80} is not E, then t for each layer, m for each of MTP, and L, "
            "with | between chunks; write it in quotes, as in 'Et*3|(tt|)*2tL'"
        )
    _require_letter_count(letters, "t", "--num-layers", num_layers)
    _require_letter_count(letters, "m", "--mtp-num-layers", mtp_layers)
    return [chunk.count("t") for chunk in letters.split("|")]


def _expand_layout(layout: str) -> str:
    """Write out the repeats of a pipeline layout: `Et*2|(t|)*2L` gives `Ett|t|t|L`."""
    without_separators = re.sub(r"[\s,'\"]", "", layout)
    letters = ""
    for term in _LAYOUT_TERM.finditer(without_separators):
        unit = term["group"] or term["letter"] or ""
        repeats = int(term["repeats"] or 1)
        if len(letters) + len(unit) * repeats > _LONGEST_LAYOUT:
            raise UserError(f"{LAYOUT} has over {_LONGEST_LAYOUT:,} parts; repeat them less")
        letters += unit * repeats
    return letters


def _require_letter_count(letters: str, letter: str, flag: str, expected: int) -> None:
    count = letters.count(letter)
    if count != expected:
        raise UserError(
            f"{LAYOUT} has {count} of {letter}, but {flag} is {expected}; change one of them"
        )


def _check_chunk_count(flag: str, chunks: int, split: PipelineSplit) -> None:
    """Refuse a layout whose number of chunks does not suit the stages and the schedule."""
    if chunks % split.stages:
        raise UserError(
            f"{flag} has {chunks} chunks; give as many to each of {split.stages} stages"
        )
    if split.schedule == ZERO_BUBBLE_V and chunks != 2 * split.stages:
        raise UserError(
            f"zero-bubble-v has 2 chunks a stage; give {flag} {2 * split.stages} chunks"
        )


# An even split


def _even_chunk_sizes(num_layers: int, split: PipelineSplit) -> list[int]:
    """The number of layers in each chunk, by depth, when they are spread as evenly as they go."""
    # The embedding and the loss may each count as a layer, until the sizes are settled.
    embedding_layers = int(split.embedding_counts_as_layer)
    loss_layers = int(split.loss_counts_as_layer)
    stage_sizes = _stage_sizes(num_layers + embedding_layers + loss_layers, split)
    chunks_per_stage = _chunks_per_stage(stage_sizes, split)

    sizes = []
    for depth, stage in enumerate(stages_by_depth(split.stages, chunks_per_stage, split.schedule)):
        # Where a stage's layers do not divide evenly, its later chunks get one more.
        index_in_stage = depth // split.stages
        sizes.append((stage_sizes[stage] + index_in_stage) // chunks_per_stage)

    sizes[0] -= embedding_layers
    sizes[-1] -= loss_layers
    if sizes[0] < 0:
        raise UserError(
            f"the first chunk has no room to count the embedding as a layer; use {LAYOUT}"
        )
    return sizes


def _stage_sizes(num_layers: int, split: PipelineSplit) -> list[int]:
    """The number of layers on each stage: as the flags fix it at either end, and even elsewhere."""
    ends = (split.first_stage_layers, split.last_stage_layers)
    fixed_sizes = [size for size in ends if size is not None]
    free_stages = split.stages - len(fixed_sizes)
    free_layers = num_layers - sum(fixed_sizes)

    if 0 < free_stages <= free_layers:
        sizes = _spread_layers(free_layers, free_stages)
    elif free_stages == 0 and free_layers == 0:
        sizes = []
    else:
        raise UserError(_explain_impossible_split(num_layers, split.stages, fixed_sizes))

    if split.first_stage_layers is not None:
        sizes.insert(0, split.first_stage_layers)
    if split.last_stage_layers is not None:
        sizes.append(split.last_stage_layers)
    return sizes


def _spread_layers(layers: int, stages: int) -> list[int]:
    """Divide layers among stages, so that the stages' sizes differ by one at most."""
    size, spare_layers = divmod(layers, stages)
    sizes = [size] * stages
    # Spare layers go from the last stage but one towards the first. The last stage computes the
    # loss, and the first holds the activations of the most microbatches.
    for index in range(spare_layers):
        sizes[stages - 2 - index] += 1
    return sizes


def _explain_impossible_split(num_layers: int, stages: int, fixed_sizes: list[int]) -> str:
    problem = (
        f"--num-layers {num_layers} cannot be split over --pipeline-model-parallel-size {stages}"
    )
    remedy = "change that size"
    if fixed_sizes:
        problem += f" with {' and '.join(map(str, fixed_sizes))} at its ends"
        remedy += " or --decoder-{first,last}-pipeline-num-layers"
    return f"{problem}; each stage needs a layer and each layer a stage, so {remedy}"


def _chunks_per_stage(stage_sizes: list[int], split: PipelineSplit) -> int:
    """The number of chunks (virtual stages) on each stage, by the flags and the schedule."""
    requested = _requested_chunks_per_stage(sum(stage_sizes), split)
    is_v_shaped = split.schedule == ZERO_BUBBLE_V
    if requested is None:
        return 2 if is_v_shaped else 1
    if is_v_shaped and requested != 2:
        raise UserError(
            f"zero-bubble-v has 2 virtual stages, not {requested}; remove the flag for those"
        )
    smallest = min(stage_sizes)
    if requested > 1 and smallest < requested:
        raise UserError(
            f"a stage of {smallest} layers cannot be cut into {requested} virtual stages; "
            f"use --num-virtual-stages-per-pipeline-rank {max(1, smallest)} or fewer stages"
        )
    return requested


def _requested_chunks_per_stage(num_layers: int, split: PipelineSplit) -> int | None:
    """The chunks per stage that the flags of interleaving ask for; None if neither applies."""
    if split.stages == 1:
        return None
    if split.layers_per_chunk is None:
        return split.chunks_per_stage
    if num_layers % split.stages:
        raise UserError(
            f"--num-layers-per-virtual-pipeline-stage needs equal stages, but {num_layers} layers "
            f"do not divide by --pipeline-model-parallel-size {split.stages}; use "
            "--num-virtual-stages-per-pipeline-rank in its place"
        )
    layers_per_stage = num_layers // split.stages
    require_divisible(
        "a stage's layer count",
        layers_per_stage,
        "--num-layers-per-virtual-pipeline-stage",
        split.layers_per_chunk,
    )
    return layers_per_stage // split.layers_per_chunk
