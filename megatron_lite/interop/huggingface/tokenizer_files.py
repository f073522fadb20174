"""Converting each of our tokenizers to a Hugging Face `tokenizer.json` that gives the same ids."""

import base64
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from megatron_lite.messages import log
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.bpe import BYTES, GPT2BPETokenizer, TikTokenizer, spelling_of
from megatron_lite.tokenizer.characters import CharacterTokenizer
from megatron_lite.tokenizer.extras import import_extra
from megatron_lite.tokenizer.folder import (
    GENERAL_CLASS,
    MODEL,
    ROLES,
    SENTENCEPIECE,
    SETTINGS,
    SPECIAL_TOKENS_MAP,
    TEKKEN,
    as_json,
    originals_in,
)
from megatron_lite.tokenizer.huggingface import HuggingFaceTokenizer
from megatron_lite.tokenizer.null import NullTokenizer
from megatron_lite.tokenizer.sentencepiece import SentencePieceTokenizer
from megatron_lite.tokenizer.sentencepiece_twin import SPACE

Json = dict[str, Any]


class TokenizerFiles(NamedTuple):
    """A tokenizer as a Hugging Face folder holds it."""

    files: dict[str, bytes]  # the content of each, by name; none for bare ids
    special_ids: dict[str, int | None]  # by their keys in config.json


def tokenizer_files(tokenizer: Tokenizer, keeps_start: bool = False) -> TokenizerFiles:
    """Make a tokenizer's files, with those that it came from, and list its special ids.

    With `keeps_start`, a Hugging Face tokenizer goes on adding its start token even if the run's
    data had none.
    """
    special_ids = _special_ids(tokenizer)
    if isinstance(tokenizer, NullTokenizer):
        return TokenizerFiles({}, special_ids)

    settings: Json = {"tokenizer_class": GENERAL_CLASS, "clean_up_tokenization_spaces": False}
    if isinstance(tokenizer, HuggingFaceTokenizer):
        content = json.loads(tokenizer.files[MODEL])
        settings |= tokenizer.hf_settings
        settings["eos_token"] = tokenizer.decode([tokenizer.eod])
        own_code = settings.pop("auto_map", None)
        if own_code:  # which is not exported
            settings["tokenizer_class"] = GENERAL_CLASS
        if tokenizer.omitted and not keeps_start:
            unseen = tokenizer.decode(tokenizer.omitted)
            log.warning("training saw no %s around its texts, so the export adds none", unseen)
            content["post_processor"] = _prepending_processor({})
            settings |= {"add_bos_token": False, "add_eos_token": False}
        else:
            settings.setdefault("add_bos_token", _adds_start(tokenizer))
    else:
        content = {"version": "1.0", "added_tokens": _added_tokens(tokenizer.special_tokens)}
        content |= _converted(tokenizer)
        added = {token["content"] for token in content["added_tokens"]}
        settings |= {role: name for role, name in tokenizer.role_names.items() if name in added}
        settings["add_bos_token"] = _adds_start(tokenizer)

    settings |= tokenizer.roles
    settings |= _changed_templates(tokenizer, settings.get("chat_template"))
    # llama.cpp reads these beside a tokenizer.model, where it does not read tokenizer.json.
    settings["added_tokens_decoder"] = _by_id(content["added_tokens"])
    if isinstance(tokenizer, SentencePieceTokenizer):
        settings["add_prefix_space"] = _proto_of(tokenizer).normalizer_spec.add_dummy_prefix

    files = _original_files(tokenizer, settings)
    files |= {MODEL: json.dumps(content).encode(), SETTINGS: as_json(settings)}
    return TokenizerFiles(files, special_ids)


def _special_ids(tokenizer: Tokenizer) -> dict[str, int | None]:
    """The ids of the end, padding and start tokens. As in GPT-2, the end may serve as the start."""
    eos = tokenizer.eod if tokenizer.eod >= 0 else None
    bos = eos if tokenizer.bos is None else tokenizer.bos
    return {"eos_token_id": eos, "pad_token_id": tokenizer.pad, "bos_token_id": bos}


def _adds_start(tokenizer: Tokenizer) -> bool:
    """Whether the tokenizer, as transformers runs it, puts its start token before a text."""
    return [*tokenizer.start, *tokenizer.encode("")][:1] == [tokenizer.bos]


def _changed_templates(tokenizer: Tokenizer, stored: object) -> Json:
    """The setting `chat_template`, if the run had another template than the `stored` ones.

    The run's then takes the place of those that transformers would choose unasked.
    """
    template = tokenizer.config.chat_template
    if not template or template == tokenizer.own_template:
        return {}
    named = stored if isinstance(stored, list) else []
    others = [entry for entry in named if entry["name"] not in ("default", "tool_use")]
    if not others:
        return {"chat_template": template}
    return {"chat_template": [{"name": "default", "template": template}, *others]}


def _by_id(added_tokens: list[Json]) -> Json:
    """The added tokens of a tokenizer.json, as tokenizer_config.json lists them."""
    return {
        str(token["id"]): {key: value for key, value in token.items() if key != "id"}
        for token in added_tokens
    }


def _original_files(tokenizer: Tokenizer, settings: Json) -> dict[str, bytes]:
    """The files that a tokenizer was read from, as far as a Hugging Face folder can have them."""
    if isinstance(tokenizer, GPT2BPETokenizer | SentencePieceTokenizer):
        return dict(tokenizer.files)
    files = originals_in(tokenizer.files)
    if tokenizer.chat_template != tokenizer.own_template:
        files.pop(TEKKEN, None)  # a loader that finds it writes conversations in Mistral's way
    if SPECIAL_TOKENS_MAP in files:
        files[SPECIAL_TOKENS_MAP] = _with_roles(files[SPECIAL_TOKENS_MAP], settings)
    return files


def _with_roles(special_tokens_map: bytes, settings: Json) -> bytes:
    """A special_tokens_map.json that gives each role the token that the `settings` give it."""
    stored = json.loads(special_tokens_map)
    changes = {}
    for role in ROLES:
        token = stored.get(role)
        spelling = token.get("content") if isinstance(token, dict) else token
        if spelling and spelling != settings.get(role):
            changes[role] = settings.get(role)
    if not changes:
        return special_tokens_map
    return as_json({role: token for role, token in (stored | changes).items() if token})


def _converted(tokenizer: Tokenizer) -> Json:
    """The sections of tokenizer.json for a tokenizer that did not come from one."""
    if isinstance(tokenizer, GPT2BPETokenizer):
        return tokenizer.description
    if isinstance(tokenizer, TikTokenizer):
        return _from_tiktoken(tokenizer)
    if isinstance(tokenizer, SentencePieceTokenizer):
        return _from_sentencepiece(tokenizer)
    if isinstance(tokenizer, CharacterTokenizer):
        return _from_characters(tokenizer)
    raise TypeError(f"{type(tokenizer).__name__} has no conversion to tokenizer.json")


def _from_tiktoken(tokenizer: TikTokenizer) -> Json:
    """The sections of tokenizer.json for tiktoken's byte-level BPE, which has ranks, not merges."""
    ranks = {spelling_of(token): rank for token, rank in tokenizer.ranks().items()}
    model = {
        "type": "BPE",
        "vocab": tokenizer.special_tokens | ranks,
        "merges": _merges(ranks),
        "ignore_merges": True,  # a word that is a token is never split
    }
    steps = [_split_step(tokenizer.pattern), BYTES | {"use_regex": False}]
    pre_tokenizer = {"type": "Sequence", "pretokenizers": steps}
    return {"model": model, "pre_tokenizer": pre_tokenizer, "decoder": BYTES}


def _proto_of(tokenizer: SentencePieceTokenizer) -> Any:
    """A SentencePiece model's `ModelProto`."""
    protobuf = import_extra("sentencepiece.sentencepiece_model_pb2", "exporting this tokenizer")
    return protobuf.ModelProto.FromString(tokenizer.files[SENTENCEPIECE])


def _from_sentencepiece(tokenizer: SentencePieceTokenizer) -> Json:
    """The sections of tokenizer.json for a SentencePiece model, read from its protobuf."""
    proto = _proto_of(tokenizer)
    unknown_id = proto.trainer_spec.unk_id
    special_tokens = {proto.pieces[unknown_id].piece: unknown_id} | tokenizer.special_tokens
    # An empty text encodes to the start token, if documents were given one.
    start_tokens = {proto.pieces[token].piece: token for token in tokenizer.encode("")}
    prefix_spaces = int(proto.normalizer_spec.add_dummy_prefix)
    decoders = [
        _replace_step(SPACE, " "),
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": prefix_spaces, "stop": 0},
    ]
    return {
        "model": _sentencepiece_model(proto),
        "added_tokens": _added_tokens(special_tokens),
        "normalizer": _sentencepiece_normalizer(proto.normalizer_spec),
        "decoder": {"type": "Sequence", "decoders": decoders},
        "post_processor": _prepending_processor(start_tokens),
    }


def _sentencepiece_model(proto: Any) -> Json:
    """The Unigram or BPE model of a SentencePiece `ModelProto`."""
    trainer = proto.trainer_spec
    if trainer.model_type == trainer.UNIGRAM:
        return {
            "type": "Unigram",
            "vocab": [(piece.piece, piece.score) for piece in proto.pieces],
            "unk_id": trainer.unk_id,
            "byte_fallback": trainer.byte_fallback,
        }
    ranks = {piece.piece: -piece.score for piece in proto.pieces if piece.type == piece.NORMAL}
    return {
        "type": "BPE",
        "vocab": {piece.piece: token for token, piece in enumerate(proto.pieces)},
        "merges": _merges(ranks),
        "unk_token": proto.pieces[trainer.unk_id].piece,
        "fuse_unk": True,
        "byte_fallback": trainer.byte_fallback,
    }


def _sentencepiece_normalizer(rules: Any) -> Json:
    """The normalizer that does what a SentencePiece `NormalizerSpec` says."""
    steps = []
    if rules.precompiled_charsmap:
        table = base64.b64encode(rules.precompiled_charsmap).decode()
        steps.append({"type": "Precompiled", "precompiled_charsmap": table})
    if rules.remove_extra_whitespaces:
        steps.append(_replace_step(r"\A +| +\z|(?<= ) +", ""))
    if rules.add_dummy_prefix:
        steps.append({"type": "Prepend", "prepend": SPACE})
    steps.append(_replace_step(" ", SPACE))
    return {"type": "Sequence", "normalizers": steps}


def _from_characters(tokenizer: CharacterTokenizer) -> Json:
    """The sections of tokenizer.json for a tokenizer with one token for each character."""
    vocab = {character: token for token, character in enumerate(tokenizer.characters)}
    model = {"type": "WordLevel", "vocab": vocab, "unk_token": "<unk>"}
    return {"model": model, "pre_tokenizer": _split_step(r"[\s\S]"), "decoder": {"type": "Fuse"}}


def _added_tokens(special_tokens: Mapping[str, int]) -> list[Json]:
    """The entries of `added_tokens` for special tokens, each matched exactly as it is spelled."""
    exact = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return [
        {"id": token, "content": spelling, "special": True, **exact}
        for spelling, token in special_tokens.items()
    ]


def _merges(ranks: Mapping[str, float]) -> list[tuple[str, str]]:
    """BPE merges for ranked tokens: every way to make a token out of two, lowest rank first."""
    merges = []
    for token in sorted(ranks, key=ranks.__getitem__):
        for cut in range(1, len(token)):
            left = token[:cut]
            right = token[cut:]
            if left in ranks and right in ranks:
                merges.append((left, right))
    return merges


def _prepending_processor(tokens: Mapping[str, int]) -> Json:
    """A post-processor that puts these tokens, given by spelling and id, before each text."""
    start = [{"SpecialToken": {"id": spelling, "type_id": 0}} for spelling in tokens]
    first_text = {"Sequence": {"id": "A", "type_id": 0}}
    second_text = {"Sequence": {"id": "B", "type_id": 0}}
    return {
        "type": "TemplateProcessing",
        "single": [*start, first_text],
        "pair": [*start, first_text, *start, second_text],
        "special_tokens": {
            spelling: {"id": spelling, "ids": [token], "tokens": [spelling]}
            for spelling, token in tokens.items()
        },
    }


def _split_step(pattern: str) -> Json:
    """A pre-tokenizer that makes a word of each match of a regular expression."""
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _replace_step(pattern: str, content: str) -> Json:
    """A normalizer or decoder that replaces each match of a regular expression."""
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}
