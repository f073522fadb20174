"""Joining what an export says of its model with what the model's source said.

A key of the source stays as it was for as long as it is true. Whether it is, is not listed key by
key: config.json must read back as the same model with it as without.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from megatron_lite.arguments.model_spec import model_spec
from megatron_lite.interop.huggingface.configuration import dropout_flags, from_config
from megatron_lite.interop.huggingface.families import FAMILIES
from megatron_lite.interop.huggingface.family import Config, Family
from megatron_lite.interop.huggingface.mtp import MTP_KEYS
from megatron_lite.interop.huggingface.positions import ROPE_KEYS, WINDOW_KEYS
from megatron_lite.messages import UserError

# Keys about the source's files, such as its own code, which an export does not have.
_OF_THE_FILES = (
    "_name_or_path",
    "auto_map",
    "compression_config",
    "custom_pipelines",
    "quantization_config",
    "transformers_weights",
)
# Keys that import does not read, so that only an export can say what holds for them.
_OF_THE_EXPORT = ("architectures", "dtype", "torch_dtype", *MTP_KEYS)
# Keys, in any of the files, that no class of ours reads and that may repeat the context's length.
_LENGTH_KEYS = (
    "max_length",
    "model_max_length",
    "max_sequence_length",
    "max_seq_length",
    "max_seq_len",
    "seq_length",
)
# Keys that say one thing together, where one may hide another. They stay or go as a group.
_GROUPS = (
    ROPE_KEYS,
    WINDOW_KEYS,
    ("mlp_only_layers", "decoder_sparse_step"),
    ("embd_pdrop", "resid_pdrop"),
)


def merged_config(written: Config, source: Config) -> dict[str, Any]:
    """An export's config.json, with each key of its source's that still holds."""
    family = FAMILIES[written["model_type"]]
    said = _transferable(source, written, family)
    meaning = _meaning(written)
    merged = dict(written)
    # RoPE's group, the longest, comes last, or each later reading would repeat a notice about it.
    for group in sorted(_groups(list(said), family), key=len):
        theirs = {key: said[key] for key in group if key in said}
        others = {key: value for key, value in merged.items() if key not in group}
        # The group must be true by itself, and also beside our keys that it does not replace.
        if _meaning(others | theirs) == meaning and _meaning(merged | theirs) == meaning:
            merged |= theirs
    for synonym, key in family.synonyms.items():
        if synonym in said:
            merged[synonym] = merged[key]
    return merged | dict(family.for_other_loaders(merged))


def merged_ids(ours: Config, source: Config, has_own_start: bool) -> dict[str, Any]:
    """The ids of the end, start and padding tokens, for config.json or generation_config.json.

    The source's stay, unless they lack one of ours. Without `has_own_start`, our start token is
    only the end token in its place, and so counts for nothing.
    """
    merged = dict(ours)
    for key, ids in ours.items():
        is_stand_in = key == "bos_token_id" and not has_own_start
        if key in source and (is_stand_in or _as_set(ids) <= _as_set(source[key])):
            merged[key] = source[key]
    return merged


def with_context(settings: Config, context: int, source: Config) -> dict[str, Any]:
    """One of an export's JSON files, with each length that was the source's context set to ours.

    vLLM, for one, serves no more tokens than the least of those keys allows.
    """
    if not source:
        return dict(settings)
    _, architecture = from_config(source)
    old_context = architecture.max_position_embeddings
    changes = {key: context for key in _LENGTH_KEYS if settings.get(key) == old_context}
    return {**settings, **changes}


def _transferable(source: Config, written: Config, family: Family) -> dict[str, Any]:
    """The source's keys but for those that are known not to hold for the export."""
    dropped = {"model_type", *_OF_THE_FILES, *written.keys() & _OF_THE_EXPORT}
    old_family = FAMILIES.get(str(source.get("model_type")), family)
    dropped |= old_family.keys.keys() - family.keys.keys()  # as when upcycling changes the class
    return {key: value for key, value in source.items() if key not in dropped}


def _groups(keys: Sequence[str], family: Family) -> Iterator[Sequence[str]]:
    """Yield the groups that these keys fall into. Synonyms simply follow their keys."""
    seen = set(family.synonyms)
    for key in keys:
        if key in seen:
            continue
        group = next((group for group in _GROUPS if key in group), [key])
        seen.update(group)
        yield group


def _meaning(config: Config) -> object:
    """The model and the dropout that a config.json describes, or None if it cannot be followed."""
    try:
        family, architecture = from_config(config)
        return model_spec(architecture), dropout_flags(config, family)
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, UserError):
        return None


def _as_set(ids: object) -> set[int]:
    """The ids in a value that holds one, a list of them, or none."""
    values = ids if isinstance(ids, list) else [ids]
    return {value for value in values if isinstance(value, int)}
