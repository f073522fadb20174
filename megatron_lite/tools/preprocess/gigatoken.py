"""Faster byte-level BPE through the gigatoken library, with the ids of the ordinary tokenizer.

The library caches every word that it sees, so its engine is rebuilt every so often to bound memory.
It also knows a newer Unicode, and may split words differently at a recently added letter. Such a
text is left to the ordinary tokenizer, as is one that spells out a special token.
"""

import json
import unicodedata
from types import ModuleType
from typing import Any

import numpy as np

from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.base import replace_lone_surrogates
from megatron_lite.tokenizer.bpe import GPT2BPETokenizer
from megatron_lite.tokenizer.extras import import_extra
from megatron_lite.tokenizer.folder import MODEL
from megatron_lite.tokenizer.sentencepiece_twin import SPACE, described_as_twin, has_twin

ENGINE_LIFETIME_BYTES = 2**25  # how much text one engine encodes before it is rebuilt
_TRIAL_TEXT = "It's 12345.6,  they'LL say:\r\n\n\tnaïve cafe\u0301 (日本語) camelCase_x/y  \n 🙂 "
_STABLE_CODE_POINTS_END = 0x2A6FF  # the end of CJK Extension B


def import_gigatoken() -> ModuleType:
    return import_extra("gigatoken", "--use-gigatoken", "gigatoken")


class Gigatoken:
    """A fast encoder that gives the same ids as a byte-level BPE tokenizer, or declines the text.

    Creating one raises ValueError, or the library's RuntimeError, for any other tokenizer.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        description = _as_tokenizer_json(tokenizer)
        self._tokenizer_json = json.dumps(description)
        self._engine: Any = None
        self._engine_bytes_left = 0
        self._is_stable = _stable_code_points()
        if description["pre_tokenizer"] is None:  # the engine would take this sign for a space
            self._is_stable[ord(SPACE)] = False

        trial_ids = self.encode(_TRIAL_TEXT)
        if trial_ids is None or not np.array_equal(trial_ids, tokenizer.encode_array(_TRIAL_TEXT)):
            raise ValueError("its ids differ on a trial text")

    def encode(self, text: str) -> np.ndarray | None:
        """Return the text's token ids, or None if the ordinary tokenizer must encode it."""
        content = replace_lone_surrogates(text).encode()
        if len(content) > ENGINE_LIFETIME_BYTES or self._tokenizer.count_special(text):
            return None
        if not text.isascii() and not self._has_only_stable_characters(text):
            return None
        if len(content) >= self._engine_bytes_left:
            self._rebuild_engine()
        self._engine_bytes_left -= len(content)
        return self._engine.encode(content)

    def _has_only_stable_characters(self, text: str) -> bool:
        code_points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
        non_ascii = code_points[code_points > 127]
        return bool(self._is_stable.take(non_ascii, mode="clip").all())

    def _rebuild_engine(self) -> None:
        self._engine = None  # first, or two would be in memory at once
        self._engine = import_gigatoken().Tokenizer.from_json(self._tokenizer_json)
        self._engine_bytes_left = ENGINE_LIFETIME_BYTES


def _stable_code_points() -> np.ndarray:
    """For each code point, whether words split at it alike in every version of Unicode since 3.2.

    That holds for the characters that 3.2 had assigned, and for all symbols and punctuation.
    """
    is_stable = []
    for code_point in range(_STABLE_CODE_POINTS_END):
        character = chr(code_point)
        was_assigned = unicodedata.ucd_3_2_0.category(character) != "Cn"
        is_stable.append(was_assigned or unicodedata.category(character)[0] in "SP")
    is_stable.append(False)  # for all higher code points, which are clipped to this entry
    return np.array(is_stable)


def _as_tokenizer_json(tokenizer: Tokenizer) -> dict[str, Any]:
    """Describe a byte-level BPE tokenizer in the format of Hugging Face's tokenizer.json."""
    if isinstance(tokenizer, GPT2BPETokenizer):
        return tokenizer.description
    description = json.loads(tokenizer.files.get(MODEL, b"{}"))
    if has_twin(description):
        return described_as_twin(description)
    is_byte_level = "ByteLevel" in str(description.get("pre_tokenizer"))
    if not is_byte_level or description["normalizer"] not in (None, {"type": "NFC"}):
        raise ValueError("it is used for GPT-2's files, and for byte-level BPE in a tokenizer.json")
    return description
