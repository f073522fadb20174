"""Each of our tokenizers as a `tokenizer.json` that gives the same ids, with its special tokens."""

import base64
import json
from collections.abc import Mapping
from typing import Any

from megatron_lite.messages import log
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.bpe import BYTES, GPT2BPETokenizer, TikTokenizer, spelling_of
from megatron_lite.tokenizer.characters import CharacterTokenizer
from megatron_lite.tokenizer.folder import GENERAL_CLASS, GENERATION
from megatron_lite.tokenizer.huggingface import HuggingFaceTokenizer
from megatron_lite.tokenizer.sentencepiece import SentencePieceTokenizer
from megatron_lite.tokenizer.sources import import_extra

Parts = tuple[dict[str, Any], dict[int, str]]  # of a tokenizer.json; its special tokens by id
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as SentencePiece spells it
PLAIN = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
USUAL_NAMES = {"bos_token": "<s>", "unk_token": "<unk>"}


def tokenizer_files(
    tokenizer: Tokenizer, keeps_start: bool = False
) -> tuple[dict[str, bytes], dict[str, int | None]]:
    """The files by name, none for bare ids; and the special ids for config.json."""
    files, special = {name: x for name, x in tokenizer.files.items() if name != GENERATION}, {}
    settings: dict[str, Any] = {
        "tokenizer_class": GENERAL_CLASS,
        "clean_up_tokenization_spaces": False,
    }
    if isinstance(tokenizer, HuggingFaceTokenizer):
        content = json.loads(files["tokenizer.json"])
        added = content.get("added_tokens", [])
        special = {tokenizer.eod: tokenizer.decode([tokenizer.eod])}
        special |= {token["id"]: token["content"] for token in added}
        for name in ("tokenizer_config.json", "special_tokens_map.json"):
            settings |= json.loads(files.get(name, "{}"))
        if settings.pop("auto_map", None):  # which names code that is not exported
            settings["tokenizer_class"] = GENERAL_CLASS
        if tokenizer.omitted and not keeps_start:
            unseen = tokenizer.decode(tokenizer.omitted)
            log.warning("training saw no %s around its texts, so the export adds none", unseen)
            files["tokenizer.json"] = json.dumps(content | {"post_processor": _template()}).encode()
            settings |= {"add_bos_token": False, "add_eos_token": False}
    elif convert := CONVERTERS.get(type(tokenizer)):
        parts, special = convert(tokenizer)
        added = [{"id": n, "content": s, "special": True, **PLAIN} for n, s in special.items()]
        content = {"version": "1.0", "added_tokens": added, **parts}
        files = {"tokenizer.json": json.dumps(content).encode()}
        settings |= {role: name for role, name in USUAL_NAMES.items() if name in special.values()}
    ids = {"eos": tokenizer.eod if tokenizer.eod >= 0 else None, "pad": tokenizer.pad}
    settings |= {f"{role}_token": special[n] for role, n in ids.items() if n in special}
    start: Any = settings.get("bos_token")
    start = start["content"] if isinstance(start, dict) else start
    ids["bos"] = next((n for n in special if special[n] == start), ids["eos"])
    if (template := tokenizer.config.chat_template) and template != tokenizer.own_template:
        settings["chat_template"] = template
    if files:
        files["tokenizer_config.json"] = json.dumps(settings, indent=2).encode()
    return files, {f"{role}_token_id": number for role, number in ids.items()}


def _gpt2(tokenizer: GPT2BPETokenizer) -> Parts:
    return tokenizer.description, {tokenizer.eod: tokenizer.tokens[tokenizer.eod]}


def _tiktoken(tokenizer: TikTokenizer) -> Parts:
    reserved = tokenizer.config.tiktoken_num_special_tokens
    special = {n: tokenizer.decode([n]) for n in range(reserved)}
    ranks = {spelling_of(token): n for token, n in tokenizer.ranks().items()}
    vocab = {name: n for n, name in special.items()} | ranks
    model = {"type": "BPE", "vocab": vocab, "merges": _merges(ranks), "ignore_merges": True}
    steps = [_split(tokenizer.pattern), BYTES | {"use_regex": False}]
    words = {"type": "Sequence", "pretokenizers": steps}
    return {"model": model, "pre_tokenizer": words, "decoder": BYTES}, special


def _sentencepiece(tokenizer: SentencePieceTokenizer) -> Parts:
    messages = import_extra("sentencepiece.sentencepiece_model_pb2", "exporting this tokenizer")
    proto = messages.ModelProto.FromString(tokenizer.files["tokenizer.model"])
    trainer, rules, pieces = proto.trainer_spec, proto.normalizer_spec, proto.pieces
    special = {n: p.piece for n, p in enumerate(pieces) if p.type in (p.UNKNOWN, p.CONTROL)}
    scored = [(p.piece, p.score) for p in pieces]
    model = {"type": "Unigram", "vocab": scored, "unk_id": trainer.unk_id}
    if trainer.model_type != trainer.UNIGRAM:
        merges = _merges({p.piece: -p.score for p in pieces if p.type == p.NORMAL})
        model = {"type": "BPE", "vocab": {p.piece: n for n, p in enumerate(pieces)}}
        model |= {"merges": merges, "unk_token": special[trainer.unk_id], "fuse_unk": True}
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
    parts = {
        "model": model | {"byte_fallback": trainer.byte_fallback},
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }
    if start := tokenizer.encode(""):  # only if documents were given a start token
        parts["post_processor"] = _template((special[start[0]], start[0]))
    return parts, special


def _characters(tokenizer: CharacterTokenizer) -> Parts:
    vocab = {character: n for n, character in enumerate(tokenizer.characters)}
    model = {"type": "WordLevel", "vocab": vocab, "unk_token": "<unk>"}
    return {"model": model, "pre_tokenizer": _split(r"[\s\S]"), "decoder": {"type": "Fuse"}}, {}


def _merges(ranks: Mapping[str, float]) -> list[tuple[str, str]]:
    """Every way to make a token out of two, the best token first."""
    cuts = ((t[:n], t[n:]) for t in sorted(ranks, key=ranks.__getitem__) for n in range(1, len(t)))
    return [(left, right) for left, right in cuts if left in ranks and right in ranks]


def _template(*before: tuple[str, int]) -> dict[str, Any]:
    """A post-processor that puts these tokens, by name and id, before each text."""
    start = [{"SpecialToken": {"id": name, "type_id": 0}} for name, _ in before]
    first, second = ({"Sequence": {"id": text, "type_id": 0}} for text in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [*start, first],
        "pair": [*start, first, *start, second],
        "special_tokens": {name: {"id": name, "ids": [n], "tokens": [name]} for name, n in before},
    }


def _split(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _replace(pattern: str, content: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


CONVERTERS: dict[type, Any] = {
    GPT2BPETokenizer: _gpt2,
    TikTokenizer: _tiktoken,
    SentencePieceTokenizer: _sentencepiece,
    CharacterTokenizer: _characters,
}
