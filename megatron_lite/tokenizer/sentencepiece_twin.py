"""A SentencePiece `tokenizer.model` that gives the same ids as a BPE that was trained here.

llama.cpp's converter knows a tokenizer.json only by a hash of its ids for a test text, and so knows
no new one. But it takes any tokenizer.model.

SentencePiece does not split a text into words. It merges any two neighbours that spell a token. The
ids are the same all the same, if the pair of characters at a place alone decides whether a word
ends there: no token then has such a pair inside it, and so no merge crosses a word's end.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from megatron_lite.tokenizer.extras import import_extra

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as SentencePiece spells it

_LETTER = r"[\p{L}\p{M}]"
_SYMBOL = r"[^ \r\n\p{L}\p{M}\p{N}]"
# A word is one digit. Or it is spaces, then symbols, and then letters or line ends.
JOINED_WORDS = rf"\p{{N}}| *{_SYMBOL}*(?:{_LETTER}+|[\r\n]*)"

_UNKNOWN = f"<unk{SPACE}>"  # no text needs it, but SentencePiece insists on one


def byte_piece(byte: int) -> str:
    """The spelling of a byte's token, in SentencePiece and under `byte_fallback`."""
    return f"<0x{byte:02X}>"


def sentencepiece_twin(
    tokens: Sequence[str], special_tokens: Collection[str], end_token: str
) -> bytes:
    """The tokenizer.model for a BPE with byte fallback, whose ids follow the order of its merges.

    It has two more pieces, after the last token, which the format demands and no text is given.
    """
    protobuf = import_extra("sentencepiece.sentencepiece_model_pb2", "writing tokenizer.model")
    proto = protobuf.ModelProto()
    kinds = proto.SentencePiece
    bytes_by_spelling = _bytes_by_spelling()
    for number, token in enumerate(tokens):
        if token in special_tokens:
            proto.pieces.add(piece=token, type=kinds.CONTROL)
        elif token in bytes_by_spelling:
            proto.pieces.add(piece=byte_piece(bytes_by_spelling[token]), type=kinds.BYTE)
        else:  # the piece with the highest score is merged first
            proto.pieces.add(piece=token.replace(" ", SPACE), score=-number)
    proto.pieces.add(piece=byte_piece(ord(" ")), type=kinds.BYTE)
    proto.pieces.add(piece=_UNKNOWN, type=kinds.UNKNOWN)
    _set_rules(proto, end_token, tokens.index(end_token))
    return proto.SerializeToString()


def has_twin(description: Mapping[str, Any]) -> bool:
    """Whether the content of a tokenizer.json is that of a BPE with byte fallback trained here."""
    pre_tokenizer = description.get("pre_tokenizer") or {}
    return pre_tokenizer.get("pattern") == {"Regex": JOINED_WORDS} and not description["normalizer"]


def described_as_twin(description: Mapping[str, Any]) -> dict[str, Any]:
    """Such a tokenizer.json in the form that SentencePiece's models have, with no words.

    It gives the same ids to any text without a `SPACE` in it.
    """
    model = dict(description["model"])
    model["vocab"] = {token.replace(" ", SPACE): number for token, number in model["vocab"].items()}
    model["merges"] = [[part.replace(" ", SPACE) for part in merge] for merge in model["merges"]]
    normalizer = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
    return {**description, "model": model, "normalizer": normalizer, "pre_tokenizer": None}


def _bytes_by_spelling() -> dict[str, int]:
    """The byte that each token of one byte stands for. A space is a piece of its own."""
    spellings = {byte_piece(byte): byte for byte in range(256)}
    spellings |= {chr(byte): byte for byte in range(128)}
    del spellings[" "]
    return spellings


def _set_rules(proto: Any, end_token: str, eod: int) -> None:
    """Make a `ModelProto` a BPE that changes no text, and has no special role but the end."""
    trainer = proto.trainer_spec
    trainer.model_type = trainer.BPE
    trainer.vocab_size = len(proto.pieces)
    trainer.byte_fallback = True
    trainer.unk_id = len(proto.pieces) - 1
    trainer.unk_piece = _UNKNOWN
    trainer.bos_id = -1
    trainer.eos_id = eod
    trainer.eos_piece = end_token
    proto.normalizer_spec.name = "identity"
    proto.normalizer_spec.add_dummy_prefix = False
    proto.normalizer_spec.remove_extra_whitespaces = False
