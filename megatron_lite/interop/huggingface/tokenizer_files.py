"""Each of our tokenizers as a `tokenizer.json` that gives the same ids, with its special tokens."""

import base64
import json
from collections.abc import Mapping
from typing import Any

from megatron_lite.messages import log
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.bpe import BYTES, WORDS, GPT2BPETokenizer, TikTokenizer, spelling_of
from megatron_lite.tokenizer.characters import CharacterTokenizer
from megatron_lite.tokenizer.extras import import_extra
from megatron_lite.tokenizer.folder import GENERAL_CLASS, MODEL, SETTINGS, as_json
from megatron_lite.tokenizer.huggingface import HuggingFaceTokenizer
from megatron_lite.tokenizer.null import NullTokenizer
from megatron_lite.tokenizer.sentencepiece import SentencePieceTokenizer

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as SentencePiece spells it


def tokenizer_files(
    tokenizer: Tokenizer, keeps_start: bool = False
) -> tuple[dict[str, bytes], dict[str, int | None]]:
    """The files by name, none for bare ids; and the special ids for config.json."""
    eos = tokenizer.eod if tokenizer.eod >= 0 else None
    bos = eos if tokenizer.bos is None else tokenizer.bos
    ids = {"eos_token_id": eos, "pad_token_id": tokenizer.pad, "bos_token_id": bos}
    if isinstance(tokenizer, NullTokenizer):
        return {}, ids
    settings = {"tokenizer_class": GENERAL_CLASS, "clean_up_tokenization_spaces": False}
    if isinstance(tokenizer, HuggingFaceTokenizer):
        content = json.loads(tokenizer.files[MODEL])
        settings |= tokenizer.hf_settings | {"eos_token": tokenizer.decode([tokenizer.eod])}
        if settings.pop("auto_map", None):  # which names code that is not exported
            settings["tokenizer_class"] = GENERAL_CLASS
        if tokenizer.omitted and not keeps_start:
            unseen = tokenizer.decode(tokenizer.omitted)
            log.warning("training saw no %s around its texts, so the export adds none", unseen)
            content["post_processor"] = _template({})
            settings |= {"add_bos_token": False, "add_eos_token": False}
    else:
        content = {"version": "1.0", "added_tokens": _added(tokenizer.special_tokens)}
        content |= CONVERTERS[type(tokenizer)](tokenizer)
        added = {token["content"] for token in content["added_tokens"]}
        settings |= {role: name for role, name in tokenizer.role_names.items() if name in added}
    settings |= tokenizer.roles
    if (template := tokenizer.config.chat_template) and template != tokenizer.own_template:
        settings["chat_template"] = template
    return {MODEL: json.dumps(content).encode(), SETTINGS: as_json(settings)}, ids


def splits_like_qwen2(tokenizer_json: bytes) -> bool:
    """Whether it has the rules that transformers' Qwen2Tokenizer puts in place of a file's own."""
    content = json.loads(tokenizer_json)
    steps = (content.get("pre_tokenizer") or {}).get("pretokenizers", [])
    return (
        content.get("normalizer") == {"type": "NFC"}
        and [step["type"] for step in steps] == ["Split", "ByteLevel"]
        and steps[0] == _split(WORDS)
        and not steps[1].get("use_regex", True)
        and content["model"].get("type") == "BPE"
        and not content["model"].get("ignore_merges")
    )


def _tiktoken(tokenizer: TikTokenizer) -> dict[str, Any]:
    ranks = {spelling_of(token): n for token, n in tokenizer.ranks().items()}
    vocab = tokenizer.special_tokens | ranks
    model = {"type": "BPE", "vocab": vocab, "merges": _merges(ranks), "ignore_merges": True}
    steps = [_split(tokenizer.pattern), BYTES | {"use_regex": False}]
    words = {"type": "Sequence", "pretokenizers": steps}
    return {"model": model, "pre_tokenizer": words, "decoder": BYTES}


def _sentencepiece(tokenizer: SentencePieceTokenizer) -> dict[str, Any]:
    messages = import_extra("sentencepiece.sentencepiece_model_pb2", "exporting this tokenizer")
    proto = messages.ModelProto.FromString(tokenizer.files["tokenizer.model"])
    trainer, rules, pieces = proto.trainer_spec, proto.normalizer_spec, proto.pieces
    unknown = pieces[trainer.unk_id].piece
    scored = [(p.piece, p.score) for p in pieces]
    model = {"type": "Unigram", "vocab": scored, "unk_id": trainer.unk_id}
    if trainer.model_type != trainer.UNIGRAM:
        merges = _merges({p.piece: -p.score for p in pieces if p.type == p.NORMAL})
        model = {"type": "BPE", "vocab": {p.piece: n for n, p in enumerate(pieces)}}
        model |= {"merges": merges, "unk_token": unknown, "fuse_unk": True}
    normalizers = []
    if table := base64.b64encode(rules.precompiled_charsmap).decode():
        normalizers.append({"type": "Precompiled", "precompiled_charsmap": table})
    if rules.remove_extra_whitespaces:
        normalizers.append(_replace(r"\A +| +\z|(?<= ) +", ""))
    if rules.add_dummy_prefix:
        normalizers.append({"type": "Prepend", "prepend": SPACE})
    normalizers.append(_replace(" ", SPACE))
    unprefixed = {"type": "Strip", "content": " ", "start": int(rules.add_dummy_prefix), "stop": 0}
    decoders = [_replace(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}, unprefixed]
    start = {pieces[n].piece: n for n in tokenizer.encode("")}  # if documents were given one
    return {
        "model": model | {"byte_fallback": trainer.byte_fallback},
        "added_tokens": _added({unknown: trainer.unk_id} | tokenizer.special_tokens),
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "post_processor": _template(start),
    }


def _characters(tokenizer: CharacterTokenizer) -> dict[str, Any]:
    vocab = {character: n for n, character in enumerate(tokenizer.characters)}
    model = {"type": "WordLevel", "vocab": vocab, "unk_token": "<unk>"}
    return {"model": model, "pre_tokenizer": _split(r"[\s\S]"), "decoder": {"type": "Fuse"}}


def _added(special: Mapping[str, int]) -> list[dict[str, Any]]:
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return [{"id": n, "content": name, "special": True, **plain} for name, n in special.items()]


def _merges(ranks: Mapping[str, float]) -> list[tuple[str, str]]:
    """Every way to make a token out of two, the best token first."""
    cuts = ((t[:n], t[n:]) for t in sorted(ranks, key=ranks.__getitem__) for n in range(1, len(t)))
    return [(left, right) for left, right in cuts if left in ranks and right in ranks]


def _template(before: Mapping[str, int]) -> dict[str, Any]:
    """A post-processor that puts these tokens, by name and id, before each text."""
    start = [{"SpecialToken": {"id": name, "type_id": 0}} for name in before]
    first, second = ({"Sequence": {"id": text, "type_id": 0}} for text in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [*start, first],
        "pair": [*start, first, *start, second],
        "special_tokens": {x: {"id": x, "ids": [n], "tokens": [x]} for x, n in before.items()},
    }


def _split(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _replace(pattern: str, content: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


# Each gives the parts of a tokenizer.json.
CONVERTERS: dict[type, Any] = {
    GPT2BPETokenizer: lambda tokenizer: tokenizer.description,
    TikTokenizer: _tiktoken,
    SentencePieceTokenizer: _sentencepiece,
    CharacterTokenizer: _characters,
}
