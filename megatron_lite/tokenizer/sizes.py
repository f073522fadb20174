"""How much text each token stands for, so that losses compare across tokenizers."""

import numpy as np

from megatron_lite.tokenizer.base import Tokenizer
from megatron_lite.tokenizer.bpe import TikTokenizer
from megatron_lite.tokenizer.null import NullTokenizer

CUT = "\N{REPLACEMENT CHARACTER}"


def token_bytes(tokenizer: Tokenizer) -> np.ndarray:
    """By id, in UTF-8. Special tokens and bare ids have none."""
    ids, sizes = range(tokenizer.vocab_size), np.zeros(tokenizer.vocab_size, np.int32)
    if isinstance(tokenizer, NullTokenizer):
        return sizes
    # Each is decoded after a word, since a tokenizer may drop a leading space.
    word = next((n for n in ids if tokenizer.decode([n]).isalnum()), 0)
    start, special = len(tokenizer.decode([word])), {*tokenizer.special_tokens.values()}
    for token, spelling in zip(ids, tokenizer._tokens(), strict=False):
        if token in special or token == tokenizer.eod:
            continue
        text = tokenizer.decode([word, token])[start:]
        if isinstance(tokenizer, TikTokenizer):
            sizes[token] = len(bytes.fromhex(spelling))
        elif CUT in text and CUT not in spelling:  # part of a character: <0xE6>, or a letter a byte
            sizes[token] = 1 if spelling.startswith("<0x") else len(spelling)
        else:
            sizes[token] = len(text.encode(errors="replace"))
    return sizes
