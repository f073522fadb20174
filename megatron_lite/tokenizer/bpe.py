"""Byte-level BPE tokenizers that run on tiktoken: GPT-2's two files, and Megatron's ranked list.

BPE is from Sennrich et al., "Neural Machine Translation of Rare Words with Subword Units"
(https://arxiv.org/abs/1508.07909).
"""

import base64
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar

import msgspec
import numpy as np
import regex
import tiktoken

from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.files import decode
from megatron_lite.limits import parse_json
from megatron_lite.messages import UserError
from megatron_lite.tokenizer.base import Tokenizer, UnencodableText
from megatron_lite.tokenizer.hub import download
from megatron_lite.tokenizer.sources import refuse_rank_file

GPT2_ON_HUB = "openai-community/gpt2"
END_OF_TEXT = "<|endoftext|>"
# GPT-2's pre-tokenizer and decoder, as a tokenizer.json describes them.
BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
# The special tokens of Megatron's TikTokenizer, unless --tiktoken-special-tokens names others.
_DEFAULT_SPECIAL_TOKENS = ("<unk>", "<s>", "</s>", "<mask>", "<pad>", "<cls>", "<sep>")
_DEFAULT_TIKTOKEN_SIZE = 2**17

# Pre-tokenization: these patterns split a text into words, and no token spans two words.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]"  # may stand before a word's letters, as a space does
_SYMBOL = r"[^\s\p{L}\p{N}]"
_SPACES = r"\s+(?!\S)|\s+"
WORD_PATTERNS = {
    "gpt2": rf"'(?:[sdmt]|ll|ve|re)| ?\p{{L}}++| ?\p{{N}}++| ?{_SYMBOL}++|{_SPACES}",
    # The two values of --tiktoken-pattern.
    "v1": rf"{_LEAD}?+\p{{L}}+|\p{{N}}| ?{_SYMBOL}++[\r\n]*|\s*[\r\n]|{_SPACES}",
    "v2": rf"{_LEAD}?{_UPPER}*{_LOWER}+|{_LEAD}?{_UPPER}+{_LOWER}*|\p{{N}}"
    rf"| ?{_SYMBOL}+[\r\n/]*|\s*[\r\n]+|{_SPACES}",
}
# Qwen2's pattern, for tokenizers that are trained here: GPT-4's words, but each digit alone.
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _byte_alphabet() -> dict[str, int]:
    """GPT-2's byte-level alphabet: the byte that each character in its files stands for.

    A visible byte is spelled as itself, and each other byte as the next character past 255.
    """
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    hidden = [byte for byte in range(256) if byte not in visible]
    alphabet = {chr(byte): byte for byte in visible}
    for number, byte in enumerate(hidden):
        alphabet[chr(256 + number)] = byte
    return alphabet


_BYTE_OF = _byte_alphabet()
_CHARACTER_OF = {byte: character for character, byte in _BYTE_OF.items()}


def bytes_of(token: str) -> bytes:
    """The bytes of a token that is spelled in GPT-2's byte-level alphabet."""
    try:
        return bytes(map(_BYTE_OF.__getitem__, token))
    except KeyError:  # a token that was added by hand is spelled plainly
        return token.encode(errors="replace")


def spelling_of(token: bytes) -> str:
    """Spell a token's bytes in GPT-2's byte-level alphabet."""
    return "".join(map(_CHARACTER_OF.__getitem__, token))


class _TiktokenBPE(Tokenizer):
    """A BPE that tiktoken encodes, from a subclass's word pattern and merge ranks."""

    pattern: str  # which splits a text into words
    tokens: list[str]  # by id

    @abstractmethod
    def ranks(self) -> dict[bytes, int]:
        """Each token's rank in the order of merging, by its bytes. Lower ranks merge first."""

    def vocabulary(self) -> Iterable[str]:
        return self.tokens

    def _encode(self, text: str) -> np.ndarray:
        """The ranks of a text's tokens."""
        try:
            return self._text_encoder.encode_to_numpy(text, disallowed_special=())
        except ValueError:  # a million like characters in a row overflow its regex's stack
            return np.fromiter(self._ranks_word_by_word(text), np.uint32)

    def _ranks_word_by_word(self, text: str) -> Iterator[int]:
        """Split a text into words with Python's `regex`, and leave only the merging to tiktoken."""
        for word in regex.finditer(self.pattern, text):
            yield from self._word_encoder.encode_ordinary(word[0])

    @cached_property
    def _text_encoder(self) -> tiktoken.Encoding:
        return self._encoder(self.pattern)

    @cached_property
    def _word_encoder(self) -> tiktoken.Encoding:
        return self._encoder("(?s).+")  # takes all its input as one word

    def _encoder(self, pattern: str) -> tiktoken.Encoding:
        # With no special token at all, tiktoken looks for one at every character.
        never_used = {END_OF_TEXT: 2**31}
        return tiktoken.Encoding(
            self.name, pat_str=pattern, mergeable_ranks=self.ranks(), special_tokens=never_used
        )


class GPT2BPETokenizer(_TiktokenBPE):
    """A byte-level BPE from a vocab.json and a merges.txt; by default, GPT-2's from the hub."""

    paths: ClassVar = {"vocab_file": "vocab.json", "merge_file": "merges.txt"}
    pattern = WORD_PATTERNS["gpt2"]

    def __init__(self, config: TokenizerConfig, files: dict[str, bytes]) -> None:
        super().__init__(config, files)
        self._ids = self._parse_vocabulary()
        self.tokens = sorted(self._ids, key=self._ids.__getitem__)
        self.vocab_size = len(self.tokens)
        self.eod = self._ids[END_OF_TEXT]
        self.special_tokens = {END_OF_TEXT: self.eod}
        # The bytes rank first, and then what each merge makes. Ids need not follow this order.
        merged = ["".join(pair) for pair in self.merges()]
        self._token_of_rank = list(dict.fromkeys([*_BYTE_OF, *merged]))
        ids = [self._ids.get(token, -1) for token in self._token_of_rank]  # -1 for a missing byte
        self._id_of_rank = np.array(ids, np.int32)

    @classmethod
    def read_files(cls, config: TokenizerConfig) -> dict[str, bytes]:
        if config.vocab_file:
            return super().read_files(config)
        remedy = "give --vocab-file and --merge-file"
        return {
            name: download(GPT2_ON_HUB, name, remedy).read_bytes() for name in cls.paths.values()
        }

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(bytes_of(self.tokens[token]) for token in ids).decode(errors="replace")

    def merges(self) -> Iterator[list[str]]:
        """The pairs of tokens that merges.txt joins, in the order of their priority."""
        lines = decode(self.files["merges.txt"], "replace").splitlines()
        for number, line in enumerate(lines, 1):
            pair = line.split()
            if not pair or (number == 1 and line.startswith("#version")):
                continue
            if len(pair) != 2 or "".join(pair) not in self._ids:
                raise UserError(
                    f"--merge-file {self.config.merge_file}, line {number}: {line[:40]!r} does not "
                    f"make a token of {self.config.vocab_file}; give two files of one tokenizer"
                )
            yield pair

    @property
    def description(self) -> dict[str, Any]:
        """This tokenizer as the model, pre-tokenizer and decoder of a tokenizer.json."""
        model = {"type": "BPE", "vocab": self._ids, "merges": list(self.merges())}
        return {"model": model, "pre_tokenizer": BYTES, "decoder": BYTES}

    def ranks(self) -> dict[bytes, int]:
        return {bytes_of(token): rank for rank, token in enumerate(self._token_of_rank)}

    def _encode(self, text: str) -> np.ndarray:
        ranks = super()._encode(text)
        ids = self._id_of_rank[ranks]
        if ids.min(initial=0) < 0:
            byte = _BYTE_OF[self._token_of_rank[ranks[ids.argmin()]]]
            raise UnencodableText(f"{self.config.vocab_file} has no token for the byte {byte:#04x}")
        return ids

    def _parse_vocabulary(self) -> dict[str, int]:
        """Each token's id, from vocab.json. Ids must count from 0, and one must end a document."""
        refusal = UserError(
            f"--vocab-file {self.config.vocab_file} is not a JSON object of tokens, numbered from "
            f"0, with {END_OF_TEXT} among them; give GPT-2's vocab.json, or another "
            "--tokenizer-type (HuggingFaceTokenizer reads tokenizer.json)"
        )
        try:
            ids = msgspec.convert(parse_json(self.files["vocab.json"]), dict[str, int])
        except (ValueError, msgspec.ValidationError):
            raise refusal from None
        if END_OF_TEXT not in ids or sorted(ids.values()) != list(range(len(ids))):
            raise refusal
        return ids


class _RankedToken(msgspec.Struct):
    """One entry in the JSON file of a TikTokenizer."""

    rank: int
    token_bytes: str  # in base64


class TikTokenizer(_TiktokenBPE):
    """Megatron's TikTokenizer: a byte-level BPE from a JSON list of ranked tokens.

    The ids reserved for special tokens come first, and then the file's tokens in order of rank.
    """

    paths: ClassVar = {"tokenizer_model": "tiktoken.json"}
    options = (
        "vocab_size",
        "tiktoken_pattern",
        "tiktoken_num_special_tokens",
        "tiktoken_special_tokens",
    )

    def __init__(self, config: TokenizerConfig, files: dict[str, bytes]) -> None:
        super().__init__(config, files)
        self.pattern = WORD_PATTERNS[config.tiktoken_pattern]
        names = self._special_token_names()
        self.special_tokens = {name: number for number, name in enumerate(names)}
        self.eod = self.special_tokens["</s>"]
        self.pad = self.special_tokens.get("<pad>")

        self._bytes = [name.encode() for name in names] + self._parse_ranked_tokens()
        self.vocab_size = config.vocab_size or min(len(self._bytes), _DEFAULT_TIKTOKEN_SIZE)
        reserved = config.tiktoken_num_special_tokens
        if not reserved + 256 <= self.vocab_size <= len(self._bytes):
            raise UserError(
                f"--vocab-size {self.vocab_size} must be from {reserved + 256} to "
                f"{len(self._bytes)} for {config.tokenizer_model} with {reserved} reserved ids"
            )
        self.tokens = [token.hex() for token in self._bytes[: self.vocab_size]]

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(self._bytes[token] for token in ids).decode(errors="replace")

    def ranks(self) -> dict[bytes, int]:
        # Ids rise with the ranks, so each id serves as its token's rank.
        ids = range(self.config.tiktoken_num_special_tokens, self.vocab_size)
        return {self._bytes[token]: token for token in ids}

    def _special_token_names(self) -> list[str]:
        """The spelling of each reserved id: those of the flags, and then numbered placeholders."""
        reserved = self.config.tiktoken_num_special_tokens
        names = list(self.config.tiktoken_special_tokens or _DEFAULT_SPECIAL_TOKENS[:reserved])
        are_distinct = len(set(names)) == len(names)
        if not are_distinct or "</s>" not in names or len(names) > reserved:
            raise UserError(
                f"--tiktoken-special-tokens {' '.join(names)} must be distinct, include </s> and "
                f"number at most --tiktoken-num-special-tokens {reserved}"
            )
        return names + [f"<SPECIAL_{number}>" for number in range(len(names), reserved)]

    def _parse_ranked_tokens(self) -> list[bytes]:
        """The file's tokens in order of rank. They must be distinct, and start with every byte."""
        file = self.files["tiktoken.json"]
        refuse_rank_file(file, self.config.tokenizer_model)
        refusal = UserError(
            f"--tokenizer-model {self.config.tokenizer_model} is not a JSON list of distinct "
            '{"rank", "token_bytes"} that starts with the 256 bytes; give such a file, '
            "or another --tokenizer-type"
        )
        try:
            content = parse_json(file)
            if isinstance(content, dict):  # Mistral's tekken.json
                content = content["vocab"]
            entries = msgspec.convert(content, list[_RankedToken])
            by_rank = {entry.rank: base64.b64decode(entry.token_bytes) for entry in entries}
            tokens = [by_rank[rank] for rank in range(len(entries))]
        except (ValueError, KeyError, msgspec.ValidationError):
            raise refusal from None
        every_byte = [bytes([byte]) for byte in range(256)]
        if sorted(tokens[:256]) != every_byte or len(set(tokens)) != len(tokens):
            raise refusal
        return tokens
