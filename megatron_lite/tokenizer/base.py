"""What every tokenizer offers. Each is a pure function of its flags and its files' bytes.

The spelling of a special token inside a text stays text, unless the caller asks for its id.
"""

import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any, ClassVar

import numpy as np

from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.messages import UserError
from megatron_lite.tokenizer.sources import read_file, read_template

PATH_FIELDS = ("vocab_file", "merge_file", "tokenizer_model")
SPELLED = "special tokens that are spelled out stay text (%s seen); see --special-tokens-in-text"


class UnencodableText(UserError):
    """A fault of one text, and not of the tokenizer."""


def whole_characters(text: str) -> str:
    """JSON can spell half a surrogate pair; it becomes U+FFFD."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


class Tokenizer(ABC):
    paths: ClassVar[dict[str, str]] = {}  # its flags that name a file: that file in a checkpoint
    options: ClassVar[tuple[str, ...]] = ()  # its other flags

    vocab_size: int  # unpadded
    eod: int
    pad: int | None = None  # only an id of its own, whose labels training masks
    role_names: Mapping[str, str] = {"bos_token": "<s>", "unk_token": "<unk>"}  # if it has them
    own_template: str | None = None  # the chat template in its files
    template_name = "the chat template"  # for messages

    def __init__(self, config: TokenizerConfig, files: dict[str, bytes]) -> None:
        self.config, self.files = config, files

    @classmethod
    def flags(cls) -> tuple[str, ...]:
        """The fields of TokenizerConfig that have an effect."""
        return "tokenizer_type", "chat_template", *cls.paths, *cls.options

    @classmethod
    def read_files(cls, config: TokenizerConfig) -> dict[str, bytes]:
        """The files that the flags point to, by their names in a checkpoint."""
        return {
            name: read_file(getattr(config, flag), f"--{flag.replace('_', '-')}")
            for flag, name in cls.paths.items()
        }

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abstractmethod
    def _encode(self, text: str) -> np.ndarray: ...

    @abstractmethod
    def _tokens(self) -> Iterable[str]:
        """Each token's spelling, in the order of the ids."""

    @property
    def start(self) -> list[int]:
        """What transformers would put before a prompt, and `encode` omits."""
        return []

    @property
    def stops(self) -> list[int]:
        """The ids that end generation."""
        return [self.eod]

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        return {}

    @property
    def roles(self) -> dict[str, str]:
        """The special tokens that transformers knows by role, as in {"eos_token": "</s>"}."""
        roles = {role: x for role, x in self.role_names.items() if x in self.special_tokens}
        by_id = {self.pad: "pad_token", self.eod: "eos_token"}
        return roles | {by_id[n]: name for name, n in self.special_tokens.items() if n in by_id}

    @property
    def bos(self) -> int | None:
        return self.special_tokens.get(self.role_names.get("bos_token", ""))

    @property
    def chat_template(self) -> str | None:
        return self.config.chat_template or self.own_template

    def use_template(self, given: str | None) -> None:
        """A chat template, or its file. From now on it is among the settings."""
        if given:
            template = read_template(given)
            self.config = replace(self.config, chat_template=template)
            self.template_name = "the chat template" + f" {given}" * (given != template)

    def encode(self, text: str, special: bool = False) -> list[int]:
        return self.encode_array(text, special).tolist()

    def encode_array(self, text: str, special: bool = False) -> np.ndarray:
        text = whole_characters(text)
        return self._encode_with_special(text) if special else self._encode(text)

    def count_special(self, text: str) -> int:
        return len(self.spellings.findall(text)) if self.special_tokens else 0

    def _encode_with_special(self, text: str) -> np.ndarray:
        first, *rest = self.spellings.split(text) if self.special_tokens else [text]
        parts: list[Any] = [self._encode(first)]
        start_tokens = len(self._encode(""))
        for name, after in zip(rest[::2], rest[1::2], strict=True):
            parts += [[self.special_tokens[name]], self._encode(after)[start_tokens:]]
        return np.concatenate(parts).astype(np.int32)

    @cached_property
    def spellings(self) -> re.Pattern[str]:
        longest_first = sorted(self.special_tokens, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    def fit_within(self, rows: int) -> None:  # noqa: B027
        """Leave out ids past a model's last row, if no text can give them."""

    @cached_property
    def fingerprint(self) -> str:
        """The identity of the mapping from tokens to ids, wherever its files lie."""
        return self.fingerprint_of_first(None)

    def fingerprint_of_first(self, count: int | None) -> str:
        tokens = list(islice(self._tokens(), count))
        return hashlib.sha256(json.dumps(tokens).encode()).hexdigest()[:16]

    def extends(self, other: "Tokenizer") -> bool:
        """Whether it has each of the other's tokens at the same id. It may have more."""
        return self.fingerprint_of_first(len(list(other._tokens()))) == other.fingerprint

    @property
    def name(self) -> str:
        source = self.config.vocab_file or self.config.tokenizer_model
        origin = f" from {source}" if source else ""
        return f"{self.config.tokenizer_type}{origin} ({self.vocab_size:,} tokens)"

    @property
    def settings(self) -> dict[str, Any]:
        """The flags that are set and have an effect, as JSON holds them."""
        values = {name: getattr(self.config, name) for name in self.flags()}
        values = {name: value for name, value in values.items() if value or type(value) is int}
        return json.loads(json.dumps(values, default=str))

    def export(self) -> tuple[dict[str, Any], dict[str, bytes]]:
        """Settings, and files by name, from which `restore_tokenizer` builds it again."""
        return self.settings | self.paths, dict(self.files)
