"""Finding the stored chunks of each tensor in Megatron-LM's `torch` and `torch_dist` formats."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from megatron_lite.interop.megatron.checkpoint import MegatronCheckpoint
from megatron_lite.interop.megatron.files import (
    METADATA,
    ByteRange,
    file_of_range,
    rank_files,
    read_metadata,
    read_range,
)
from megatron_lite.interop.megatron.pickles import Archive, Inert, decoding
from megatron_lite.interop.megatron.tensor_names import NOT_WEIGHTS, our_name
from megatron_lite.parallel.specs import Box
from megatron_lite.storage import AnyPath
from megatron_lite.storage.mirror import local_copy

_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
}
_MODEL_KEY = re.compile(r"(embedding|decoder|output_layer|mtp)\.")  # and not the optimizer's
_BLOCK_TENSOR = re.compile(r"blocks\.(?P<layer>\d+)\.(?P<name>.*?)(?P<expert>\d*)")


class StoredChunk(NamedTuple):
    """A part of one of our tensors, or of one expert's, as Megatron stored it."""

    name: str
    expert: int | None
    box: Box  # the `torch` format gives only its shape; the ranks' order tells where it lies
    read: Callable[[], Tensor]


class _Rank(NamedTuple):
    """The place, in the model-parallel layout, of the rank that wrote a file."""

    tensor_rank: int
    stage: int
    first_expert: int


def torch_dist_chunks(saved: MegatronCheckpoint) -> Iterator[StoredChunk]:
    """Yield the chunks of a `torch_dist` checkpoint's model.

    Its tensors are global. Layers are stacked unless they differ, and experts within the layers.
    """
    folder = saved.folder
    with decoding(folder / METADATA):
        metadata = read_metadata(folder)
        byte_ranges = {}
        for index, place in metadata["storage_data"].items():
            if index.state.get("offset") is not None:
                byte_ranges[index.state["fqn"], _size(index.state["offset"])] = place.state

        for key, stored in metadata["state_dict_metadata"].items():
            if not _MODEL_KEY.match(key) or NOT_WEIGHTS.search(key):
                continue
            name = our_name(key, saved.architecture.multi_latent_attention)
            for chunk in stored.state["chunks"]:
                stacked_box = Box(_size(chunk.state["offsets"]), _size(chunk.state["sizes"]))
                layer_name, expert, box = _unstacked(key, name, stacked_box)
                byte_range = byte_ranges[key, stacked_box.start]
                read = partial(_read_from_range, folder, byte_range, box.shape)
                yield StoredChunk(layer_name, expert, box, read)


def _unstacked(key: str, name: str, box: Box) -> tuple[str, int | None, Box]:
    """Turn the leading dimensions of a chunk's box into a layer in its name, and its expert."""
    leading = 0
    if re.match(r"blocks\.\D", name):
        name = name.replace("blocks.", f"blocks.{box.start[leading]}.", 1)
        leading += 1
    expert = None
    if ".experts." in name:
        expert = box.start[leading]
        leading += 1
    if math.prod(box.shape[:leading]) != 1:
        raise ValueError(f"a chunk of {key} spans layers or experts")
    return name, expert, Box(box.start[leading:], box.shape[leading:])


def rank_file_chunks(saved: MegatronCheckpoint) -> Iterator[StoredChunk]:
    """Yield the chunks of a `torch` checkpoint's model: of each tensor, one for each tensor rank.

    Each file numbers its own layers and experts from 0, and here they get their global numbers.
    """
    layers_seen = 0
    yielded = set()
    for stage_chunks in _chunks_by_stage(saved):
        first_layer = layers_seen
        for rank, chunk in stage_chunks:
            name = chunk.name
            expert = None
            in_block = _BLOCK_TENSOR.fullmatch(name)
            if in_block:
                layer = first_layer + int(in_block["layer"])
                layers_seen = max(layers_seen, layer + 1)
                name = f"blocks.{layer}.{in_block['name']}"
                if in_block["expert"]:
                    expert = rank.first_expert + int(in_block["expert"])
            if (name, expert, rank.tensor_rank) not in yielded:  # other ranks hold copies
                yielded.add((name, expert, rank.tensor_rank))
                yield chunk._replace(name=name, expert=expert)


def _chunks_by_stage(saved: MegatronCheckpoint) -> list[list[tuple[_Rank, StoredChunk]]]:
    """The locally numbered chunks of each virtual pipeline stage, in the order of the layers."""
    has_mla = saved.architecture.multi_latent_attention
    stages: dict[tuple[int, int], list[tuple[_Rank, StoredChunk]]] = defaultdict(list)
    for path in rank_files(saved.folder):
        copy = local_copy(path)
        with decoding(path), open(copy, "rb") as file:
            archive = Archive(file)
            rank = _rank_of(path, saved)
            for section in archive.content:
                if not re.fullmatch(r"model\d*", section):  # model0, model1 ... if interleaved
                    continue
                virtual_stage = int(section.removeprefix("model") or 0)
                for key, stored in _tensors_in(archive.content[section]):
                    _, _, shape, *_ = stored.arguments
                    read = partial(_read_from_file, copy, archive, stored)
                    chunk = StoredChunk(our_name(key, has_mla), None, Box.unsharded(shape), read)
                    stages[virtual_stage, rank.stage].append((rank, chunk))
    return [stages[place] for place in sorted(stages)]


def _rank_of(path: AnyPath, saved: MegatronCheckpoint) -> _Rank:
    """Read a rank from its folder's name, `mp_rank_TT[_PPP][_EEE]`: tensor, pipeline, expert."""
    numbers = [int(number) for number in path.parent.name.split("_")[2:]]
    stage = 0
    if saved.args["pipeline_model_parallel_size"] > 1:
        stage = numbers[1]
    first_expert = 0
    expert_ranks = saved.args["expert_model_parallel_size"]
    if expert_ranks > 1:
        if len(numbers) < 2:
            raise ValueError("its folder's name has no expert rank")
        first_expert = numbers[-1] * (saved.architecture.num_experts // expert_ranks)
    return _Rank(tensor_rank=numbers[0], stage=stage, first_expert=first_expert)


def _size(stored: Inert) -> tuple[int, ...]:
    """The numbers in a pickled `torch.Size`."""
    return tuple(stored.arguments[0])


def _tensors_in(state: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Inert]]:
    """Yield each pickled weight of a nested state dict, with its dotted key."""
    for key, value in state.items():
        if NOT_WEIGHTS.search(key):
            continue
        if getattr(value, "name", "").startswith("_rebuild_"):
            yield prefix + key, _plain_tensor(value)
        elif isinstance(value, dict):
            yield from _tensors_in(value, f"{prefix}{key}.")


def _plain_tensor(stored: Inert) -> Inert:
    """The pickled tensor itself, out of the parameter that may wrap it."""
    if stored.name.startswith("_rebuild_parameter"):
        stored = stored.arguments[0]
    if stored.name != "_rebuild_tensor_v2":
        raise ValueError("it has a weight that is no plain tensor, as with FP8")
    return stored


def _rebuild(file: IO[bytes], archive: Archive, stored: Inert) -> Tensor:
    """Build a pickled tensor as torch's `_rebuild_tensor_v2` would, reading only its own bytes."""
    storage, offset, shape, strides, *_ = _plain_tensor(stored).arguments
    _, storage_class, storage_key, *_ = storage
    dtype = _DTYPES[storage_class.name]
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    content = archive.read(file, storage_key, offset * dtype.itemsize, span * dtype.itemsize)
    return torch.frombuffer(content, dtype=dtype).as_strided(shape, strides)


def _read_from_file(path: Path, archive: Archive, stored: Inert) -> Tensor:
    """Read one tensor out of a rank's file in the `torch` format."""
    with decoding(path), open(path, "rb") as file:
        return _rebuild(file, archive, stored)


def _read_from_range(folder: AnyPath, byte_range: ByteRange, shape: Sequence[int]) -> Tensor:
    """Read the one tensor that a byte range of the `torch_dist` format holds."""
    with decoding(file_of_range(folder, byte_range)):
        file = read_range(folder, byte_range)
        archive = Archive(file)
        return _rebuild(file, archive, archive.content).reshape(shape)
