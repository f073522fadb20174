"""Writing a checkpoint as a Hugging Face folder, with one tensor in memory at a time.

The rule: only files that an export wrote, and that nobody has changed since, are ever replaced.
"""

import json
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from megatron_lite.checkpoint.header import safetensors_header
from megatron_lite.checkpoint.load import SavedState
from megatron_lite.checkpoint.manifest import Checkpoint
from megatron_lite.checkpoint.megatron import MegatronCheckpoint
from megatron_lite.checkpoint.megatron_weights import MegatronWeights
from megatron_lite.files import publish, write_durably
from megatron_lite.flags.inference import DTYPES
from megatron_lite.flags.model import Architecture, ModelOptions
from megatron_lite.hf.configuration import to_config
from megatron_lite.hf.families import DEEPSEEK_V3, GEMMA3, GPT2, QWEN2, QWEN2_MOE, Family
from megatron_lite.hf.tokenizer_files import tokenizer_files
from megatron_lite.layout.shards import Box
from megatron_lite.limits import parse_json, read_at_most
from megatron_lite.messages import UserError, log
from megatron_lite.model.gpt import outline
from megatron_lite.recipe import NO_RECIPE
from megatron_lite.state.parameters import Piece, WeightSource
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.chat import Chat

RECORD, VERSION, UNFINISHED = "megatron_lite_export.json", 1, ".unfinished-export"


@dataclass(frozen=True)
class Exported:
    folder: Path
    iteration: int | None
    architecture: Architecture
    tokenizer: Tokenizer | None
    flags: Mapping[str, Any]
    shapes: dict[str, list[int]]
    weights: WeightSource
    recipe: dict[str, Any] | None = None

    @classmethod
    def of(cls, saved: Checkpoint) -> "Exported":
        manifest = saved.manifest
        shapes = {name: each["shape"] for name, each in manifest.tensors.items()}
        return cls(
            saved.folder, saved.iteration, saved.architecture, saved.read_tokenizer(),
            manifest.flags, shapes, SavedState(saved), manifest.recipe,
        )  # fmt: skip

    @classmethod
    def of_megatron(cls, saved: MegatronCheckpoint, given: Mapping[str, Any]) -> "Exported":
        """`given` may name its tokenizer, whose size tells the vocabulary from its padding."""
        tokenizer, architecture = None, saved.architecture
        try:
            tokenizer = saved.read_tokenizer(given)
            architecture = replace(architecture, vocabulary=tokenizer.vocab_size)
        except UserError as error:
            if given:
                raise
            log.warning(
                "the tokenizer of %s is not at hand, so the padding of its vocabulary is exported "
                "too; the tokenizer's flags can name it: %s", saved.folder, error,
            )  # fmt: skip
        weights = MegatronWeights(saved, outline(architecture, NO_RECIPE))
        shapes = {name: list(shape) for name, shape in weights.names.items()}
        return cls(saved.folder, None, architecture, tokenizer, saved.args, shapes, weights)


def export(source: Checkpoint | Exported, folder: Path, dtype: str | None = None) -> None:
    checkpoint = Exported.of(source) if isinstance(source, Checkpoint) else source
    architecture, tokenizer = checkpoint.architecture, checkpoint.tokenizer
    family, config = to_config(architecture, checkpoint.recipe)
    dtype = dtype or next((name for name in DTYPES if checkpoint.flags.get(name)), "fp32")
    # What a model of Megatron's or of the hub saw before is not on record.
    keeps_start = checkpoint.iteration is None or "init_from_hf" in checkpoint.flags
    files, special_ids = tokenizer_files(tokenizer, keeps_start) if tokenizer else ({}, {})
    config |= special_ids | _dropout(checkpoint.flags, family) | {"torch_dtype": DTYPES[dtype]}
    if not files:
        log.warning("there is no tokenizer to export, so add your tokenizer's files")
    elif family in (QWEN2, QWEN2_MOE) and b"Qwen2Tokenizer" not in files["tokenizer_config.json"]:
        log.warning(
            "AutoTokenizer may split text by Qwen's rule for any %s; load this tokenizer with "
            "PreTrainedTokenizerFast", family.class_name,
        )  # fmt: skip

    # Without a length, transformers' pipeline would generate past the last position.
    generation: dict[str, Any] = special_ids | {"max_length": architecture.max_position_embeddings}
    chat = Chat(tokenizer) if tokenizer and tokenizer.config.chat_template else tokenizer
    if chat and len(chat.stops) > 1:
        generation["eos_token_id"] = chat.stops
    files |= {"config.json": _json(config), "generation_config.json": _json(generation)}

    ours, kind = _shapes(checkpoint, family), getattr(torch, DTYPES[dtype])
    theirs = {
        key: torch.empty(shape, dtype=_type_of(name, kind), device="meta")
        for name in ours
        for key, shape in family.shapes(name, ours[name], architecture).items()
    }
    header = safetensors_header(theirs)
    weights = chain([header], _buffers(checkpoint, family, ours, kind))
    with _replacing(folder, checkpoint.iteration) as unfinished:
        write_durably(unfinished / "model.safetensors", weights)
        for name, content in files.items():
            write_durably(unfinished / name, [content])
    log.info("wrote %s to %s: %s in %s", checkpoint.folder, folder, family.class_name, dtype)


def _dropout(flags: Mapping[str, Any], family: Family) -> dict[str, float]:
    hidden, attention = (
        flags.get(name, getattr(ModelOptions, name))
        for name in ("hidden_dropout", "attention_dropout")
    )
    if family is GPT2:
        return {"embd_pdrop": hidden, "resid_pdrop": hidden, "attn_pdrop": attention}
    return {"attention_dropout": attention}


def _shapes(checkpoint: Exported, family: Family) -> dict[str, list[int]]:
    """Of our tensors that are exported, and of the zeros that their model cannot go without."""
    architecture = checkpoint.architecture
    ours = dict(checkpoint.shapes)
    if architecture.mtp_num_layers:
        log.warning("transformers has no multi-token prediction, so its weights are left out")
        ahead = tuple(
            f"blocks.{n}." for n in range(architecture.num_layers, architecture.num_blocks)
        )
        ours = {name: shape for name, shape in ours.items() if not name.startswith(ahead)}
    if family is GPT2:
        linear = [name for name in ours if name.startswith("blocks.") and len(ours[name]) == 2]
        ours |= {name.replace(".weight", ".bias"): ours[name][:1] for name in linear}
    if family is not DEEPSEEK_V3:
        return ours
    biases, hidden = {}, architecture.hidden_size
    for layer in filter(architecture.has_experts, range(architecture.num_layers)):
        mlp = f"blocks.{layer}.mlp."
        biases[f"{mlp}router.expert_bias"] = [architecture.num_experts]
        ours.setdefault(f"{mlp}shared.up.weight", [0, hidden])
        ours.setdefault(f"{mlp}shared.down.weight", [hidden, 0])
    return biases | ours  # the widest type first, so that each tensor is aligned


def _type_of(name: str, dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if name.endswith("expert_bias") else dtype


def _tensors(checkpoint: Exported, name: str, shape: Sequence[int]) -> Iterator[torch.Tensor]:
    """It, or its experts in turn."""
    if name not in checkpoint.shapes:
        yield from [torch.zeros(shape)] * all(shape)
        return
    is_stacked = len(shape) == 3
    experts = (Box((expert, 0, 0), (1, *shape[1:])) for expert in range(shape[0]))
    for box in experts if is_stacked else [Box.whole(shape)]:
        piece = Piece(name, tuple(shape), box, torch.empty(box.shape), is_stacked)
        checkpoint.weights.fill(piece)
        yield piece.tensor


def _buffers(
    checkpoint: Exported, family: Family, shapes: Mapping[str, Sequence[int]], dtype: torch.dtype
) -> Iterator[Any]:
    """Where they split one of our tensors by rows, its bytes are theirs back to back."""
    architecture = checkpoint.architecture
    parts = ((name, x) for name, shape in shapes.items() for x in _tensors(checkpoint, name, shape))
    for name, tensor in parts:
        if name.endswith("norm.weight"):
            tensor += architecture.apply_layernorm_1p - (family is GEMMA3)
        if architecture.rotary_interleaved and re.search("qkv|query_norm|key_norm", name):
            # In each head of queries and keys, the even dimensions and then the odd.
            turned = tensor[: sum(architecture.qkv_sizes[:2])].unflatten(
                0, (-1, architecture.kv_channels)
            )
            turned.copy_(torch.cat([turned[:, ::2], turned[:, 1::2]], 1))
        tensor = (tensor.T if family.is_transposed(name, tensor.dim()) else tensor).to(
            _type_of(name, dtype)
        )
        if not all(bound.isfinite() for bound in tensor.aminmax()):
            raise UserError(f"{name} is not finite in {dtype}; give another --dtype or --ckpt-step")
        yield tensor.contiguous().view(torch.uint8).numpy().data


@contextmanager
def _replacing(folder: Path, iteration: int | None) -> Iterator[Path]:
    """An earlier export stays whole until this one is; config.json leaves first and comes last."""
    _earlier_export(folder)  # refuses a folder of other files before anything is written
    unfinished = folder / UNFINISHED
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.mkdir(parents=True)
    try:
        yield unfinished
        stamps = _stamps(unfinished)
        record = {"version": VERSION, "iteration": iteration, "files": stamps}
        write_durably(unfinished / RECORD, [_json(record)])
        old = sorted(_earlier_export(folder), key=lambda name: name != "config.json")
        new = RECORD, *sorted(stamps, key=lambda name: name == "config.json")
        publish({unfinished / name: folder / name for name in new}, [folder / name for name in old])
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def _earlier_export(folder: Path) -> list[str]:
    try:
        written = dict(parse_json(read_at_most(folder / RECORD))["files"])
    except (OSError, ValueError, TypeError, KeyError):
        written = {}
    present = _stamps(folder) if folder.exists() else {}
    for name in present:
        if present[name] != written.get(name):
            raise UserError(
                f"--to-hf {folder} holds {name}, which is not as an export wrote it and is never "
                "overwritten; give a new or empty folder"
            )
    return list(present)


def _stamps(folder: Path) -> dict[str, list[int]]:
    stats = {p.name: p.lstat() for p in folder.iterdir() if p.name not in (RECORD, UNFINISHED)}
    return {name: [stat.st_size, stat.st_mtime_ns] for name, stat in sorted(stats.items())}


def _json(content: Mapping[str, Any]) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"
