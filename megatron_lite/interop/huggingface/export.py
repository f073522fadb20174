"""Writing a checkpoint as a Hugging Face folder, with one tensor in memory at a time."""

import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_lite.arguments.flags.model import Architecture, ModelOptionFlags
from megatron_lite.arguments.model_spec import architecture_of, model_spec
from megatron_lite.checkpoint.header import safetensors_header
from megatron_lite.checkpoint.lineage import inputs_of
from megatron_lite.checkpoint.load import SavedState
from megatron_lite.checkpoint.manifest import Checkpoint
from megatron_lite.files import write_durably
from megatron_lite.inference.flags import DTYPES
from megatron_lite.interop.huggingface.configuration import from_config, to_config
from megatron_lite.interop.huggingface.families import DEEPSEEK_V3, GEMMA3, GPT2, QWEN2, Family
from megatron_lite.interop.huggingface.tokenizer_files import splits_like_qwen2, tokenizer_files
from megatron_lite.interop.megatron.checkpoint import MegatronCheckpoint
from megatron_lite.interop.megatron.weights import MegatronWeights
from megatron_lite.messages import UserError, log
from megatron_lite.model.gpt import meta_model
from megatron_lite.model.recipe import NO_RECIPE
from megatron_lite.outputs import Output
from megatron_lite.parallel.parameters import tensors_of
from megatron_lite.parallel.pieces import Piece, WeightSource
from megatron_lite.parallel.specs import Box
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.chat import Chat
from megatron_lite.tokenizer.folder import GENERATION, MODEL, TOKENIZER_FILES, as_json
from megatron_lite.tokenizer.from_checkpoint import tokenizer_of

RECORD = "megatron_lite_export.json"  # the receipt
UNFINISHED = ".unfinished-export"
WEIGHTS = "model.safetensors"


def export(
    saved: Checkpoint | MegatronCheckpoint,
    folder: Path,
    dtype: str | None = None,
    tokenizer_flags: Mapping[str, Any] | None = None,
    *,
    overwrite: bool = False,
    allow_tokenizer_mismatch: bool = False,
) -> None:
    """The flags are for a checkpoint of Megatron's, which does not carry its tokenizer."""
    weights: WeightSource
    if isinstance(saved, Checkpoint):
        flags, recipe, iteration = saved.manifest.flags, saved.manifest.recipe, saved.iteration
        tokenizer: Tokenizer | None = tokenizer_of(saved)
        architecture, weights = architecture_of(saved.spec), SavedState(saved)
    else:
        flags, recipe, iteration = dict(saved.args), None, None
        tokenizer, architecture = _tokenizer_of_megatron(saved, tokenizer_flags or {})
        weights = MegatronWeights(saved, meta_model(model_spec(architecture), NO_RECIPE))
    family, config = to_config(architecture, recipe)
    if architecture.mtp_num_layers:
        log.warning("transformers has no multi-token prediction, so its weights are left out")
    dtype = dtype or next((name for name in DTYPES if flags.get(name)), "fp32")
    config |= _dropout(flags, family) | {"torch_dtype": DTYPES[dtype]}
    # Whether a model of Megatron's or of the hub saw start tokens is not on record.
    keeps_start = iteration is None or "init_from_hf" in flags
    files = _small_files(config, tokenizer, keeps_start, architecture.max_position_embeddings)
    if family is QWEN2 and MODEL in files and not allow_tokenizer_mismatch:
        _require_qwen2_tokenizer(files[MODEL], saved.folder)

    shapes = _shapes(config)
    # The routers' biases stay fp32, and come first so that each tensor is aligned.
    types = {name: torch.float32 for name in shapes if name.endswith("expert_bias")}
    types |= {name: getattr(torch, DTYPES[dtype]) for name in shapes if name not in types}
    theirs = {
        key: torch.empty(shape, dtype=types[name], device="meta")
        for name in types
        for key, shape in family.shapes(name, shapes[name], architecture).items()
    }
    buffers = (
        _converted(name, tensor, types[name], architecture, family)
        for name in types
        if all(shapes[name])
        for tensor in _read(weights, name, shapes[name])
    )
    with _replacing(saved, folder, [WEIGHTS, *files], overwrite) as staging:
        write_durably(staging / WEIGHTS, chain([safetensors_header(theirs)], buffers))
        for name, content in files.items():
            write_durably(staging / name, [content])
    log.info("wrote %s to %s: %s in %s", saved.folder, folder, family.class_name, dtype)


def _tokenizer_of_megatron(
    saved: MegatronCheckpoint, flags: Mapping[str, Any]
) -> tuple[Tokenizer | None, Architecture]:
    """Only its size tells the vocabulary from the padding."""
    try:
        tokenizer = saved.read_tokenizer(flags)
    except UserError as error:
        if flags:
            raise
        log.warning(
            "the tokenizer of %s is not at hand, so the padding of its vocabulary is exported "
            "too; the tokenizer's flags can name it: %s", saved.folder, error,
        )  # fmt: skip
        return None, saved.architecture
    return tokenizer, replace(saved.architecture, vocabulary=tokenizer.vocab_size)


def _small_files(
    config: dict[str, Any], tokenizer: Tokenizer | None, keeps_start: bool, context: int
) -> dict[str, bytes]:
    """All but the weights, by name."""
    files, special_ids = tokenizer_files(tokenizer, keeps_start) if tokenizer else ({}, {})
    if not files:
        log.warning("there is no tokenizer to export, so add your tokenizer's files")
    # Without a length, transformers' pipeline would generate past the last position.
    generation: dict[str, Any] = special_ids | {"max_length": context}
    chat = Chat(tokenizer) if tokenizer and tokenizer.config.chat_template else tokenizer
    if chat and len(chat.stops) > 1:
        generation["eos_token_id"] = chat.stops
    return files | {"config.json": as_json(config | special_ids), GENERATION: as_json(generation)}


def _require_qwen2_tokenizer(tokenizer_json: bytes, source: Path) -> None:
    """For this one model type, transformers passes over the rules in tokenizer.json."""
    if not splits_like_qwen2(tokenizer_json):
        raise UserError(
            f"AutoTokenizer splits text by Qwen's rules for every {QWEN2.class_name}, and so would "
            f"give other ids than the tokenizer of {source}; give --allow-tokenizer-mismatch, and "
            "load the export's tokenizer with PreTrainedTokenizerFast"
        )


def _dropout(flags: Mapping[str, Any], family: Family) -> dict[str, float]:
    hidden, attention = (
        flags.get(name, getattr(ModelOptionFlags, name))
        for name in ("hidden_dropout", "attention_dropout")
    )
    if family is GPT2:
        return {"embd_pdrop": hidden, "resid_pdrop": hidden, "attn_pdrop": attention}
    return {"attention_dropout": attention}


def _shapes(config: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    """Of each tensor of the model that `config` describes, by our names."""
    family, architecture = from_config(config)
    tensors = tensors_of(meta_model(model_spec(architecture), NO_RECIPE))
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    if family is DEEPSEEK_V3:  # which always has shared experts, if only of no width
        for layer in filter(architecture.has_experts, range(architecture.num_layers)):
            shared = f"blocks.{layer}.mlp.shared"
            shapes.setdefault(f"{shared}.up.weight", (0, architecture.hidden_size))
            shapes.setdefault(f"{shared}.down.weight", (architecture.hidden_size, 0))
    return shapes


def _read(weights: WeightSource, name: str, shape: tuple[int, ...]) -> Iterator[Tensor]:
    """It, or its experts in turn. A bias that only their model has is zero."""
    is_stacked = len(shape) == 3
    experts = (Box((expert, 0, 0), (1, *shape[1:])) for expert in range(shape[0]))
    for box in experts if is_stacked else [Box.unsharded(shape)]:
        piece = Piece(name, shape, box, torch.zeros(box.shape), is_stacked)
        if name in weights.names:
            weights.fill(piece)
        elif box.size and not name.endswith("bias"):
            raise UserError(f"the checkpoint lacks {name}; give another --ckpt-step")
        yield piece.tensor


def _converted(
    name: str, tensor: Tensor, dtype: torch.dtype, architecture: Architecture, family: Family
) -> memoryview:
    """Where they split one of our tensors by rows, its bytes are theirs back to back."""
    if name.endswith("norm.weight"):
        tensor += architecture.apply_layernorm_1p - (family is GEMMA3)
    if architecture.rotary_interleaved and re.search("qkv|query_norm|key_norm", name):
        # In each head of queries and keys, the even dimensions and then the odd.
        rotated = tensor[: sum(architecture.qkv_sizes[:2])]
        heads = rotated.unflatten(0, (-1, architecture.kv_channels))
        heads.copy_(torch.cat([heads[:, ::2], heads[:, 1::2]], 1))
    tensor = (tensor.T if family.is_transposed(name, tensor.dim()) else tensor).to(dtype)
    if not all(bound.isfinite() for bound in tensor.aminmax()):
        raise UserError(f"{name} is not finite in {dtype}; give another --dtype or --ckpt-step")
    return tensor.contiguous().view(torch.uint8).numpy().data


@contextmanager
def _replacing(
    saved: Checkpoint | MegatronCheckpoint, folder: Path, names: Sequence[str], overwrite: bool
) -> Iterator[Path]:
    """A folder to write these files in. An earlier export stays whole until they all are."""
    output = Output("convert-checkpoint", "--to-hf", folder / RECORD, inputs_of(saved), overwrite)
    output.require_writable()
    present = sorted(folder.iterdir()) if folder.exists() else []
    others = [path for path in present if path.name not in (*names, RECORD, UNFINISHED)]
    output.refuse_others(path for path in others if not path.name.startswith(".unfinished-"))
    stale = [path for path in others if output.wrote(path) or path.name in TOKENIZER_FILES]
    output.check(stale)
    output.check([folder / name for name in names], may_match=(folder / RECORD).exists())

    unfinished = folder / UNFINISHED
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.mkdir(parents=True)
    try:
        yield unfinished
        in_order = sorted(names, key=lambda name: name == "config.json")  # it marks a whole model
        output.publish({unfinished / name: folder / name for name in in_order}, stale)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
