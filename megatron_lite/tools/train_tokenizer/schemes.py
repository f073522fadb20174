"""The two kinds of BPE that can be trained, each as a tokenizer and its trainer's options.

Byte-level BPE follows GPT-2. BPE over characters, with bytes for the rare ones, follows Llama 2.
Both give back any text exactly, and both begin from 256 tokens that stand for one byte each.
"""

import json
from collections import Counter
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING

from megatron_lite.tokenizer.bpe import WORDS
from megatron_lite.tokenizer.sentencepiece_twin import JOINED_WORDS, SPACE, byte_piece

if TYPE_CHECKING:
    import tokenizers

_ASCII = bytes(range(128))
# SentencePiece has no room for a NUL in a token, so that too is known only as a byte.
_ASCII_CHARACTERS = [chr(byte) for byte in range(1, 128)]
_FALLBACK_BYTES = [byte_piece(byte) for byte in (0, *range(128, 256))]
_BYTES_PER_RAREST_CHARACTER = 10**6  # a character that is rarer than this is left to its bytes
_LONGEST_TOKEN = 256  # in characters; SentencePiece refuses far longer ones
_LEAST_COUNT = 2  # of a pair or a character that becomes a token


def train_byte_level(
    library: ModuleType, pieces: Sequence[bytes], vocab_size: int, special_tokens: list[str]
) -> "tokenizers.Tokenizer":
    """Learn BPE over the bytes of Qwen2's words. `library` is the tokenizers module."""
    pre_tokenizers = library.pre_tokenizers
    map_to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    model = library.Tokenizer(library.models.BPE())
    model.pre_tokenizer = pre_tokenizers.Sequence([_split_into(library, WORDS), map_to_bytes])
    model.decoder = library.decoders.ByteLevel()

    trainer = library.trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=_LEAST_COUNT,
        special_tokens=special_tokens,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    model.train_from_iterator((piece.decode() for piece in pieces), trainer)
    return model


def train_with_byte_fallback(
    library: ModuleType, pieces: Sequence[bytes], vocab_size: int, special_tokens: list[str]
) -> "tokenizers.Tokenizer":
    """Learn BPE over characters, in the form that has a twin in SentencePiece's format."""
    reserved = [*special_tokens, *_FALLBACK_BYTES]
    free_ids = vocab_size - len(reserved) - len(_ASCII_CHARACTERS)
    alphabet = _ASCII_CHARACTERS + _common_characters(pieces)[: free_ids // 2]

    model = library.Tokenizer(library.models.BPE(byte_fallback=True))
    model.pre_tokenizer = _split_into(library, JOINED_WORDS)
    decoders = library.decoders
    model.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])

    # The library would choose an alphabet too, but it breaks ties at random.
    trainer = library.trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=_LEAST_COUNT,
        special_tokens=reserved,
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        max_token_length=_LONGEST_TOKEN,
        show_progress=False,
    )
    model.train_from_iterator((piece.decode() for piece in pieces), trainer)

    # The bytes were called special only so that they would get ids.
    description = json.loads(model.to_str())
    description["added_tokens"] = description["added_tokens"][: len(special_tokens)]
    return library.Tokenizer.from_str(json.dumps(description))


def _common_characters(pieces: Sequence[bytes]) -> list[str]:
    """The characters beyond ASCII that are worth a token, the most common first."""
    counts = Counter[str]()
    for piece in pieces:
        counts.update(piece.translate(None, _ASCII).decode())
    del counts[SPACE]  # which SentencePiece could not tell from a space
    text_bytes = sum(len(piece) for piece in pieces)
    least = max(_LEAST_COUNT, text_bytes // _BYTES_PER_RAREST_CHARACTER)
    return [character for character, count in counts.most_common() if count >= least]


def _split_into(library: ModuleType, words: str) -> "tokenizers.pre_tokenizers.Split":
    """The pre-tokenizer that makes a word of each match of a regular expression."""
    return library.pre_tokenizers.Split(library.Regex(words), behavior="isolated")
