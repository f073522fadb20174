"""How many bytes of text each token stands for, so that a loss can be given in bits per byte."""

import numpy as np

from megatron_lite.tokenizer.base import Tokenizer
from megatron_lite.tokenizer.bpe import TikTokenizer
from megatron_lite.tokenizer.null import NullTokenizer

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"  # what a part of a character decodes to


def token_bytes(tokenizer: Tokenizer) -> np.ndarray:
    """Each token's length in bytes of UTF-8, by id. Special tokens and bare ids have length 0."""
    sizes = np.zeros(tokenizer.vocab_size, np.int32)
    if isinstance(tokenizer, NullTokenizer):
        return sizes
    # Each token is decoded after a word, since a tokenizer may drop a text's leading space.
    word = _first_word_token(tokenizer)
    word_length = len(tokenizer.decode([word]))
    special = {*tokenizer.special_tokens.values(), tokenizer.eod}
    for token, spelling in zip(range(tokenizer.vocab_size), tokenizer.vocabulary(), strict=False):
        if token in special:
            continue
        if isinstance(tokenizer, TikTokenizer):
            sizes[token] = len(bytes.fromhex(spelling))
        else:
            text = tokenizer.decode([word, token])[word_length:]
            sizes[token] = _size_of(text, spelling)
    return sizes


def _first_word_token(tokenizer: Tokenizer) -> int:
    """The lowest id that decodes to letters or digits alone, or 0 if none does."""
    for token in range(tokenizer.vocab_size):
        if tokenizer.decode([token]).isalnum():
            return token
    return 0


def _size_of(text: str, spelling: str) -> int:
    """The bytes of a token that decodes to `text`, and that the vocabulary spells as `spelling`."""
    splits_a_character = _REPLACEMENT in text and _REPLACEMENT not in spelling
    if not splits_a_character:
        return len(text.encode(errors="replace"))
    if spelling.startswith("<0x"):  # SentencePiece's byte fallback, such as <0xE6>
        return 1
    return len(spelling)  # a byte-level BPE spells each byte as one character
