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

from megatron_lite.arguments.flag import dashed
from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.messages import UserError
from megatron_lite.tokenizer.sources import read_file, read_template

PATH_FIELDS = ("vocab_file", "merge_file", "tokenizer_model")  # the flags that may name a file
SPELLED = "special tokens that are spelled out stay text (%s seen); see --special-tokens-in-text"


class UnencodableText(UserError):
    """One text or conversation cannot be encoded, though the tokenizer itself is sound."""


def replace_lone_surrogates(text: str) -> str:
    """Replace each lone UTF-16 surrogate, which JSON can spell and UTF-8 cannot, with U+FFFD."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


class Tokenizer(ABC):
    """The base of all tokenizers: text to ids and back, special tokens, and a checkpoint's copy.

    A subclass sets `vocab_size` and `eod`, and implements `decode`, `_encode` and `vocabulary`.
    """

    # For each flag that names one of the tokenizer's files, that file's name in a checkpoint.
    paths: ClassVar[dict[str, str]] = {}
    options: ClassVar[tuple[str, ...]] = ()  # the other flags that it reads

    vocab_size: int  # without padding
    eod: int  # the end-of-document token
    pad: int | None = None  # set only if padding has an id of its own, which the loss then masks
    # The spelling of special tokens by their role. A role counts only if there is such a token.
    role_names: Mapping[str, str] = {"bos_token": "<s>", "unk_token": "<unk>"}
    own_template: str | None = None  # the chat template in the tokenizer's files
    own_tool_template: str | None = None  # the one that they have for conversations with tools
    template_name = "the chat template"  # for messages

    def __init__(self, config: TokenizerConfig, files: dict[str, bytes]) -> None:
        self.config = config
        self.files = files

    @classmethod
    def flags(cls) -> tuple[str, ...]:
        """The fields of `TokenizerConfig` that have an effect on this type of tokenizer."""
        return "tokenizer_type", "chat_template", *cls.paths, *cls.options

    @classmethod
    def read_files(cls, config: TokenizerConfig) -> dict[str, bytes]:
        """Read the files that the flags point to. Returns them by their names in a checkpoint."""
        return {
            name: read_file(getattr(config, flag), dashed(flag)) for flag, name in cls.paths.items()
        }

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """The text that some token ids stand for."""

    @abstractmethod
    def _encode(self, text: str) -> np.ndarray:
        """The ids of a valid text, in which the spelling of a special token is plain text."""

    @abstractmethod
    def vocabulary(self) -> Iterable[str]:
        """Each token's spelling, in the order of the ids."""

    # Encoding

    def encode(self, text: str, special: bool = False) -> list[int]:
        """The ids of a text. With `special`, the spelling of a special token becomes its id."""
        return self.encode_array(text, special).tolist()

    def encode_array(self, text: str, special: bool = False) -> np.ndarray:
        """The ids of a text, as `encode` gives them, but in an array."""
        text = replace_lone_surrogates(text)
        if special:
            return self._encode_with_special(text)
        return self._encode(text)

    def _encode_with_special(self, text: str) -> np.ndarray:
        """The ids of a valid text, in which the spelling of a special token becomes its id."""
        if not self.special_tokens:
            return self._encode(text).astype(np.int32)
        # The split alternates between plain text and special tokens, and starts with text.
        first, *rest = self.spellings.split(text)
        parts: list[np.ndarray | list[int]] = [self._encode(first)]
        num_start_tokens = len(self._encode(""))  # which only the first part keeps
        for spelling, plain_text in zip(rest[::2], rest[1::2], strict=True):
            parts.append([self.special_tokens[spelling]])
            parts.append(self._encode(plain_text)[num_start_tokens:])
        return np.concatenate(parts).astype(np.int32)

    # Special tokens

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        """The id of each special token, by its spelling."""
        return {}

    @cached_property
    def spellings(self) -> re.Pattern[str]:
        """A pattern that matches the spelling of any special token, and captures it."""
        longest_first = sorted(self.special_tokens, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    def count_special(self, text: str) -> int:
        """How often a text spells out a special token."""
        if not self.special_tokens:
            return 0
        return len(self.spellings.findall(text))

    @property
    def roles(self) -> dict[str, str]:
        """The special tokens that transformers knows by role, as in {"eos_token": "</s>"}."""
        roles = {
            role: spelling
            for role, spelling in self.role_names.items()
            if spelling in self.special_tokens
        }
        for spelling, token in self.special_tokens.items():
            if token == self.eod:
                roles["eos_token"] = spelling
            elif token == self.pad:
                roles["pad_token"] = spelling
        return roles

    @property
    def bos(self) -> int | None:
        """The id of the beginning-of-sequence (BOS) token, if there is one."""
        return self.special_tokens.get(self.role_names.get("bos_token", ""))

    @property
    def start(self) -> list[int]:
        """The ids that transformers would put before a prompt, and that `encode` omits."""
        return []

    @property
    def stops(self) -> list[int]:
        """The ids that end generation."""
        return [self.eod]

    def fit_within(self, rows: int) -> None:  # noqa: B027
        """Lower `vocab_size` to an embedding's `rows`, if no text can give the ids past them."""

    # The chat template

    @property
    def chat_template(self) -> str | None:
        """The text of the Jinja chat template: that of the flags, or else the tokenizer's own."""
        return self.config.chat_template or self.own_template

    def use_template(self, given: str | None) -> None:
        """Adopt a chat template, given as its text or its file. Its text joins the settings."""
        if not given:
            return
        template = read_template(given)
        self.config = replace(self.config, chat_template=template)
        if given == template:
            self.template_name = "the chat template"
        else:
            self.template_name = f"the chat template {given}"

    # Identity, and what a checkpoint stores

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the mapping from tokens to ids, which is the same wherever the files lie."""
        return self.fingerprint_of_first(None)

    def fingerprint_of_first(self, count: int | None) -> str:
        """The fingerprint of a tokenizer that has only the first `count` of these tokens."""
        tokens = list(islice(self.vocabulary(), count))
        return hashlib.sha256(json.dumps(tokens).encode()).hexdigest()[:16]

    def extends(self, other: "Tokenizer") -> bool:
        """Whether this tokenizer has each of the other's tokens at the same id, and maybe more."""
        other_size = len(list(other.vocabulary()))
        return self.fingerprint_of_first(other_size) == other.fingerprint

    @property
    def name(self) -> str:
        """The tokenizer's type, file and size, for messages."""
        source = self.config.vocab_file or self.config.tokenizer_model
        origin = f" from {source}" if source else ""
        return f"{self.config.tokenizer_type}{origin} ({self.vocab_size:,} tokens)"

    @property
    def settings(self) -> dict[str, Any]:
        """The tokenizer's flags that are set and have an effect, in JSON's types."""
        values = {}
        for name in self.flags():
            value = getattr(self.config, name)
            if value or type(value) is int:  # an id or a count of 0 is set, and False is not
                values[name] = value
        return json.loads(json.dumps(values, default=str))

    def export(self) -> tuple[dict[str, Any], dict[str, bytes]]:
        """The settings, and the files by name, from which `restore_tokenizer` builds it again."""
        return self.settings | self.paths, dict(self.files)
