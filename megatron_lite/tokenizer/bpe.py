"""Byte-pair tokenizers that run on tiktoken: GPT-2's two files, and Megatron's ranked list."""

import base64
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import regex
import tiktoken

from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.files import decode
from megatron_lite.limits import parse_json
from megatron_lite.messages import UserError
from megatron_lite.tokenizer.base import Tokenizer, UnencodableText
from megatron_lite.tokenizer.sources import download, refuse_rank_file

GPT2_ON_HUB = "openai-community/gpt2"
END_OF_TEXT = "<|endoftext|>"
BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
RESERVED_NAMES = ("<unk>", "<s>", "</s>", "<mask>", "<pad>", "<cls>", "<sep>")

_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _SYMBOL, _SPACES = r"[^\r\n\p{L}\p{N}]", r"[^\s\p{L}\p{N}]", r"\s+(?!\S)|\s+"
WORD_PATTERNS = {
    "gpt2": rf"'(?:[sdmt]|ll|ve|re)| ?\p{{L}}++| ?\p{{N}}++| ?{_SYMBOL}++|{_SPACES}",
    "v1": rf"{_LEAD}?+\p{{L}}+|\p{{N}}| ?{_SYMBOL}++[\r\n]*|\s*[\r\n]|{_SPACES}",
    "v2": rf"{_LEAD}?{_UPPER}*{_LOWER}+|{_LEAD}?{_UPPER}+{_LOWER}*|\p{{N}}"
    rf"| ?{_SYMBOL}+[\r\n/]*|\s*[\r\n]+|{_SPACES}",
}

# GPT-2's files spell each byte as one visible character: its own, or the next one past 255.
_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
_BYTE_OF = {chr(b): b for b in _VISIBLE} | {chr(256 + n): b for n, b in enumerate(_HIDDEN)}
_CHARACTER_OF = {byte: character for character, byte in _BYTE_OF.items()}


class _OnTiktoken(Tokenizer):
    pattern: str  # which splits a text into words
    tokens: list[str]

    @abstractmethod
    def ranks(self) -> dict[bytes, int]:
        """Each token's place in the order of merging."""

    def _tokens(self) -> Iterable[str]:
        return self.tokens

    def _engine(self, pattern: str) -> tiktoken.Encoding:
        # With no special token at all, tiktoken looks for one at every character.
        never_used = {END_OF_TEXT: 2**31}
        return tiktoken.Encoding(
            self.name, pat_str=pattern, mergeable_ranks=self.ranks(), special_tokens=never_used
        )

    @cached_property
    def _text_engine(self) -> tiktoken.Encoding:
        return self._engine(self.pattern)

    @cached_property
    def _word_engine(self) -> tiktoken.Encoding:
        return self._engine("(?s).+")

    def _encode(self, text: str) -> np.ndarray:
        try:
            return self._text_engine.encode_to_numpy(text, disallowed_special=())
        except ValueError:  # a run of a million like characters overflows its regex's stack
            words = (match[0] for match in regex.finditer(self.pattern, text))
            ranks = (rank for word in words for rank in self._word_engine.encode_ordinary(word))
            return np.fromiter(ranks, np.uint32)


class GPT2BPETokenizer(_OnTiktoken):
    paths: ClassVar = {"vocab_file": "vocab.json", "merge_file": "merges.txt"}
    pattern = WORD_PATTERNS["gpt2"]

    def __init__(self, config: TokenizerConfig, files: dict[str, bytes]) -> None:
        super().__init__(config, files)
        try:
            self._ids: dict[str, int] = parse_json(files["vocab.json"])
            self.tokens = sorted(self._ids, key=self._ids.__getitem__)
            self.eod = self._ids[END_OF_TEXT]
            if sorted(self._ids.values()) != list(range(len(self._ids))):
                raise ValueError
        except (ValueError, TypeError, LookupError, AttributeError):
            raise UserError(
                f"--vocab-file {config.vocab_file} is not a JSON object of tokens, numbered from 0,"
                f" with {END_OF_TEXT} among them; give GPT-2's vocab.json, or another "
                "--tokenizer-type (HuggingFaceTokenizer reads tokenizer.json)"
            ) from None
        self.vocab_size, self.special_tokens = len(self.tokens), {END_OF_TEXT: self.eod}
        # By rank: the bytes, then what each merge makes. Ids need not follow this order.
        self._ranked = list(dict.fromkeys([*_BYTE_OF, *map("".join, self.merges())]))
        self._id_of_rank = np.array([self._ids.get(token, -1) for token in self._ranked], np.int32)

    @classmethod
    def read_files(cls, config: TokenizerConfig) -> dict[str, bytes]:
        if config.vocab_file:
            return super().read_files(config)
        remedy = "give --vocab-file and --merge-file"
        return {x: download(GPT2_ON_HUB, x, remedy).read_bytes() for x in cls.paths.values()}

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(bytes_of(self.tokens[token]) for token in ids).decode(errors="replace")

    def merges(self) -> Iterator[list[str]]:
        """The pairs of tokens to join, the best first."""
        for number, line in enumerate(decode(self.files["merges.txt"], "replace").splitlines(), 1):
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
        """As the parts of a tokenizer.json."""
        model = {"type": "BPE", "vocab": self._ids, "merges": list(self.merges())}
        return {"model": model, "pre_tokenizer": BYTES, "decoder": BYTES}

    def ranks(self) -> dict[bytes, int]:
        return {bytes_of(token): rank for rank, token in enumerate(self._ranked)}

    def _encode(self, text: str) -> np.ndarray:
        ranks = super()._encode(text)
        ids = self._id_of_rank[ranks]
        if ids.min(initial=0) < 0:
            byte = _BYTE_OF[self._ranked[ranks[ids.argmin()]]]
            raise UnencodableText(f"{self.config.vocab_file} has no token for the byte {byte:#04x}")
        return ids


class TikTokenizer(_OnTiktoken):
    """Reserved ids come first, and then the file's tokens in the order of their ranks."""

    paths: ClassVar = {"tokenizer_model": "tiktoken.json"}
    options = (
        "vocab_size",
        "tiktoken_pattern",
        "tiktoken_num_special_tokens",
        "tiktoken_special_tokens",
    )

    def __init__(self, config: TokenizerConfig, files: dict[str, bytes]) -> None:
        super().__init__(config, files)
        reserved = config.tiktoken_num_special_tokens
        names = list(config.tiktoken_special_tokens or RESERVED_NAMES[:reserved])
        if "</s>" not in names or not len(set(names)) == len(names) <= reserved:
            raise UserError(
                f"--tiktoken-special-tokens {' '.join(names)} must be distinct, include </s> and "
                f"number at most --tiktoken-num-special-tokens {reserved}"
            )
        self.pattern = WORD_PATTERNS[config.tiktoken_pattern]
        self.eod = names.index("</s>")
        self.pad = names.index("<pad>") if "<pad>" in names else None
        names += [f"<SPECIAL_{number}>" for number in range(len(names), reserved)]
        self.special_tokens = {name: number for number, name in enumerate(names)}
        self._bytes = [name.encode() for name in names] + self._ranked_tokens()
        self.vocab_size = config.vocab_size or min(len(self._bytes), 2**17)
        if not reserved + 256 <= self.vocab_size <= len(self._bytes):
            raise UserError(
                f"--vocab-size {self.vocab_size} must be from {reserved + 256} to "
                f"{len(self._bytes)} for {config.tokenizer_model} with {reserved} reserved ids"
            )
        self.tokens = [token.hex() for token in self._bytes[: self.vocab_size]]

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(self._bytes[token] for token in ids).decode(errors="replace")

    def _ranked_tokens(self) -> list[bytes]:
        refuse_rank_file(self.files["tiktoken.json"], self.config.tokenizer_model)
        try:
            content = parse_json(self.files["tiktoken.json"])
            entries = content["vocab"] if isinstance(content, dict) else content
            by_rank = {entry["rank"]: base64.b64decode(entry["token_bytes"]) for entry in entries}
            tokens = [by_rank[rank] for rank in range(len(entries))]
            every_byte = [bytes([byte]) for byte in range(256)]
            if sorted(tokens[:256]) != every_byte or len(set(tokens)) != len(tokens):
                raise ValueError
        except (ValueError, TypeError, LookupError):
            raise UserError(
                f"--tokenizer-model {self.config.tokenizer_model} is not a JSON list of distinct "
                '{"rank", "token_bytes"} that starts with the 256 bytes; give such a file, '
                "or another --tokenizer-type"
            ) from None
        return tokens

    def ranks(self) -> dict[bytes, int]:
        ids = range(self.config.tiktoken_num_special_tokens, self.vocab_size)
        return {self._bytes[token]: token for token in ids}


def bytes_of(token: str) -> bytes:
    try:
        return bytes(map(_BYTE_OF.__getitem__, token))
    except KeyError:  # a token that was added by hand is spelled plainly
        return token.encode(errors="replace")


def spelling_of(token: bytes) -> str:
    return "".join(map(_CHARACTER_OF.__getitem__, token))


# As in Qwen2: GPT-4's words, but each digit alone.
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
