"""Our global tensors out of Megatron-LM's two formats, one tensor or one expert at a time."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor, nn

from megatron_lite.interop.megatron.checkpoint import (
    RANK_FILES,
    MegatronCheckpoint,
    read_metadata,
    read_part,
)
from megatron_lite.interop.megatron.pickles import Archive, Inert, decoding
from megatron_lite.messages import UserError, listed, log
from megatron_lite.parallel.parameters import TABLES, tensors_of
from megatron_lite.parallel.pieces import Piece, WeightSource
from megatron_lite.parallel.specs import Box

# From their names to ours, in this order: those of 23.06, of Core, and of Transformer Engine.
RENAMED = {
    r"^(module\.|language_model\.)*(embedding\.|encoder\.|transformer\.|decoder\.)?": "",
    r"^layers\.": "blocks.",
    r"final_layernorm": "final_norm",
    r"self_attention\.linear_qkv\.layer_norm_|input_(layer)?norm\.": "attention_norm.",
    r"mlp\.linear_fc1\.layer_norm_|(pre_mlp|post_attention)_(layer)?norm\.": "mlp_norm.",
    r"self_attention": "attention",
    r"linear_qkv|query_key_value": "qkv",
    r"(linear_proj|dense)\.": "output.",
    r"linear_fc1|dense_h_to_4h": "up",
    r"linear_fc2|dense_4h_to_h": "down",
    r"linear_q_up_proj\.layer_norm_": "q_layernorm.",
    r"linear_kv_up_proj\.layer_norm_|kv_layernorm\.": "latent_norm.",
    r"linear_q_proj": "query",
    r"linear_q_(up|down)_proj": r"query.\1",
    r"linear_kv_(up|down)_proj": r"latent_\1",
    r"k_layernorm": "key_norm",
    r"shared_experts\.gate_weight": "shared_gate.weight",
    r"shared_experts": "shared",
    r"experts\.experts": "experts",
    r"local_experts\.(\d+)\.(.*)": r"\2\1",  # the expert's number goes last
}
NOT_WEIGHTS = re.compile(r"_extra_state|inv_freq|tokens_per_expert|word_embeddings_for_head")
TYPES = {"Double": torch.float64, "Float": torch.float32, "Half": torch.float16}
TYPES |= {"BFloat16": torch.bfloat16}


class StoredChunk(NamedTuple):
    box: Box  # the `torch` format gives only its shape; the ranks' order tells where it lies
    read: Callable[[], Tensor]


class MegatronWeights(WeightSource):
    def __init__(self, source: MegatronCheckpoint, model: nn.Module) -> None:
        """`model` has the checkpoint's architecture. Its names are checked before any is read."""
        self._source, self._architecture = source, source.architecture
        self.names = {name: tuple(x.shape) for name, x in tensors_of(model).items()}
        by_rank = any(source.folder.glob(RANK_FILES))  # the `torch` format, and not `torch_dist`
        self._join = self._concatenated if by_rank else _assembled
        self._chunks: dict[tuple[str, int | None], list[StoredChunk]] = defaultdict(list)
        for name, expert, chunk in self._of_torch() if by_rank else self._of_torch_dist():
            self._chunks[name, expert].append(chunk)
        tied_copy = {"output_layer.weight"} - self.names.keys()
        theirs = {name for name, _ in self._chunks} - tied_copy
        if ahead := {name for name in theirs if name.startswith("mtp.")}:
            log.warning("the weights of %s for multi-token prediction are not read", source.folder)
        for names, fault in (
            (theirs - ahead - self.names.keys(), "has tensors that our model has no place for"),
            (self.names.keys() - theirs, "lacks"),
        ):
            if names:
                raise UserError(
                    f"{source.folder} {fault}: {listed(sorted(names))}; give a whole checkpoint "
                    "of Megatron-LM's GPT model"
                )

    def unsharded(self, piece: Piece, expert: int | None) -> Tensor:
        name, shape = piece.name, self.names[piece.name][expert is not None :]
        wanted = piece.global_shape[expert is not None :]
        if (wanted[1:] != shape[1:]) if name in TABLES else (wanted != shape):
            raise UserError(
                f"{self._source.folder} has {name} in another size than the recipe's "
                f"{piece.global_shape}; give that tensor another name, to start it from the seed"
            )
        with decoding(self._source.folder):
            x = self._join(name, self._chunks[name, expert], wanted)
            if tuple(x.shape) != wanted:
                raise ValueError(f"{name} has the shape {[*x.shape]}, and not {[*wanted]}")
        if ".qkv." not in name:
            return x
        # Theirs are by group: its queries, its key and its value.
        groups = self._architecture.num_query_groups
        sizes = [size // groups for size in self._architecture.qkv_sizes]
        return torch.cat([y.flatten(0, 1) for y in x.unflatten(0, (groups, -1)).split(sizes, 1)])

    def _concatenated(self, name: str, chunks: list[StoredChunk], shape: tuple[int, ...]) -> Tensor:
        """From one chunk for each tensor rank, which is a copy, some rows or some columns."""
        if name in TABLES:
            return torch.cat([chunk.read() for chunk in chunks])[: shape[0]]
        if chunks[0].box.shape == shape:
            return chunks[0].read()
        parts = [chunk.read() for chunk in chunks]
        if self._architecture.is_gated and re.search(r"mlp\..*up\.", name):
            parts = [part.chunk(2)[half] for half in (0, 1) for part in parts]  # gates, then ups
        return torch.cat(parts, int(parts[0].shape[0] == shape[0]))

    def _renamed(self, key: str) -> str:
        for pattern, ours in RENAMED.items():
            key = re.sub(pattern, ours, key, count=1)
        is_latent = self._architecture.multi_latent_attention
        return key.replace("q_layernorm", "query.norm" if is_latent else "query_norm")

    def _of_torch_dist(self) -> Iterator[tuple[str, int | None, StoredChunk]]:
        """Layers are stacked, unless they differ, and experts are stacked within them."""
        folder = self._source.folder
        with decoding(folder / ".metadata"):
            metadata = read_metadata(folder)
            places = {
                (index.state["fqn"], _size(index.state["offset"])): place.state
                for index, place in metadata["storage_data"].items()
                if index.state.get("offset") is not None
            }
            for key, stored in metadata["state_dict_metadata"].items():
                is_models = re.match(r"(embedding|decoder|output_layer|mtp)\.", key)
                if not is_models or NOT_WEIGHTS.search(key):
                    continue
                name = self._renamed(key)
                by_layer, by_expert = bool(re.match(r"blocks\.\D", name)), ".experts." in name
                stacks = by_layer + by_expert
                for each in stored.state["chunks"]:
                    start, shape = _size(each.state["offsets"]), _size(each.state["sizes"])
                    if math.prod(shape[:stacks]) != 1:
                        raise ValueError(f"a chunk of {key} spans layers or experts")
                    box = Box(start[stacks:], shape[stacks:])
                    yield (
                        name.replace(".", f".{start[0]}.", 1) if by_layer else name,
                        start[by_layer] if by_expert else None,
                        StoredChunk(
                            box, partial(_read_range, folder, places[key, start], box.shape)
                        ),
                    )

    def _of_torch(self) -> Iterator[tuple[str, int | None, StoredChunk]]:
        """Each file numbers its own layers and experts from 0."""
        source = self._source
        stages: dict[tuple[int, int], list[tuple[int, int, str, StoredChunk]]] = defaultdict(list)
        has_stages = source.args["pipeline_model_parallel_size"] > 1
        ranks = source.args["expert_model_parallel_size"]
        local_experts = self._architecture.num_experts // ranks
        for path in sorted(source.folder.glob(RANK_FILES)):
            with decoding(path), open(path, "rb") as file:
                archive = Archive(file)
                tensor, *rest = map(int, path.parent.name.split("_")[2:])  # mp_rank_TT_PPP_EEE
                stage = rest[0] if has_stages else 0
                first = rest[-1] * local_experts if ranks > 1 else 0
                for key in filter(re.compile(r"model\d*").fullmatch, archive.content):
                    found = stages[int(key[5:] or 0), stage]  # by virtual stage, then by stage
                    for name, stored in _tensors_in(archive.content[key]):
                        box = Box.unsharded(stored.arguments[2])
                        chunk = StoredChunk(box, partial(_read, path, archive, stored))
                        found.append((tensor, first, self._renamed(name), chunk))
        layers, seen = 0, set()
        for _, found in sorted(stages.items()):
            before = layers
            for tensor, first, name, chunk in found:
                expert = None
                if inside := re.fullmatch(r"blocks\.(\d+)\.(.*?)(\d*)", name):
                    layer = before + int(inside[1])
                    name, layers = f"blocks.{layer}.{inside[2]}", max(layers, layer + 1)
                    expert = first + int(inside[3]) if inside[3] else None
                if (name, expert, tensor) not in seen:  # other ranks hold copies
                    seen.add((name, expert, tensor))
                    yield name, expert, chunk


def _size(stored: Inert) -> tuple[int, ...]:
    return tuple(stored.arguments[0])


def _tensors_in(state: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Inert]]:
    for key, value in state.items():
        if NOT_WEIGHTS.search(key):
            continue
        if getattr(value, "name", "").startswith("_rebuild_"):
            yield prefix + key, _plain(value)
        elif isinstance(value, dict):
            yield from _tensors_in(value, f"{prefix}{key}.")


def _plain(stored: Inert) -> Inert:
    stored = stored.arguments[0] if stored.name.startswith("_rebuild_parameter") else stored
    if stored.name != "_rebuild_tensor_v2":
        raise ValueError("it has a weight that is no plain tensor, as with FP8")
    return stored


def _tensor(file: IO[bytes], archive: Archive, stored: Inert) -> Tensor:
    (_, kind, storage, *_), offset, shape, strides, *_ = _plain(stored).arguments
    dtype = TYPES[kind.name.removesuffix("Storage")]
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    content = archive.read(file, storage, offset * dtype.itemsize, span * dtype.itemsize)
    return torch.frombuffer(content, dtype=dtype).as_strided(shape, strides)


def _read(path: Path, archive: Archive, stored: Inert) -> Tensor:
    with decoding(path), open(path, "rb") as file:
        return _tensor(file, archive, stored)


def _read_range(folder: Path, place: Mapping[str, Any], shape: Sequence[int]) -> Tensor:
    with decoding(folder / Path(place["relative_path"]).name):
        part = read_part(folder, place)
        return _tensor(part, archive := Archive(part), archive.content).reshape(shape)


def _assembled(name: str, chunks: list[StoredChunk], shape: tuple[int, ...]) -> Tensor:
    whole, box, filled = torch.empty(shape), Box.unsharded(shape), 0
    for chunk in chunks:
        if overlap := chunk.box.overlap(box):
            whole[overlap.index()] = chunk.read()[overlap.index(chunk.box)]
            filled += overlap.size
    has_more = name not in TABLES and sum(chunk.box.size for chunk in chunks) > filled
    if filled != box.size or has_more:
        raise ValueError(f"its chunks of {name} do not make up the shape {[*shape]}")
    return whole
