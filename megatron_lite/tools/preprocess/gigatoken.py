"""Byte-level BPE through the gigatoken library, with the ids of the tokenizer's usual engine.

The library caches every word that it sees, so it is made anew every so often. It also knows a newer
Unicode, so a text with a recent letter goes to the usual engine, as does one with a special token.
"""

import json
import unicodedata
from typing import Any

import numpy as np

from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.base import whole_characters
from megatron_lite.tokenizer.bpe import GPT2BPETokenizer
from megatron_lite.tokenizer.folder import MODEL
from megatron_lite.tokenizer.sources import import_extra

LIFETIME = 2**25  # bytes of text
_TRIAL = "It's 12345.6,  they'LL say:\r\n\n\tnaïve cafe\u0301 (日本語) camelCase_x/y  \n 🙂 "
_LAST_SETTLED = 0x2A6FF


def import_library() -> Any:
    return import_extra("gigatoken", "--use-gigatoken", "gigatoken")


class Gigatoken:
    """Raises ValueError, or the library's RuntimeError, for a tokenizer that it cannot serve."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._description, self._left = json.dumps(_description(tokenizer)), 0
        self._engine: Any = None
        # Letters of Unicode 3.2, and all symbols, split alike in each later version.
        characters = list(map(chr, range(_LAST_SETTLED)))
        old, now = (map(each.category, characters) for each in (unicodedata.ucd_3_2_0, unicodedata))
        settled = [a != "Cn" or b[0] in "SP" for a, b in zip(old, now, strict=True)]
        self._is_settled = np.array([*settled, False])
        if not np.array_equal(self.encode(_TRIAL), tokenizer.encode_array(_TRIAL)):
            raise ValueError("its ids differ on a trial text")

    def encode(self, text: str) -> Any:
        """None for a text that is left to the usual engine."""
        content = whole_characters(text).encode()
        if len(content) > LIFETIME or self._tokenizer.count_special(text):
            return None
        if not text.isascii():
            points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
            if not self._is_settled.take(points[points > 127], mode="clip").all():
                return None
        if len(content) >= self._left:
            self._engine = None  # first, or two would be in memory
            self._engine = import_library().Tokenizer.from_json(self._description)
            self._left = LIFETIME
        self._left -= len(content)
        return self._engine.encode(content)


def _description(tokenizer: Tokenizer) -> dict[str, Any]:
    """As a tokenizer.json."""
    if isinstance(tokenizer, GPT2BPETokenizer):
        return tokenizer.description
    description = json.loads(tokenizer.files.get(MODEL, b"{}"))
    is_bytes = "ByteLevel" in str(description.get("pre_tokenizer"))
    if not is_bytes or description["normalizer"] not in (None, {"type": "NFC"}):
        raise ValueError("it is used for GPT-2's files, and for byte-level BPE in a tokenizer.json")
    return description
