"""What every tokenizer offers. Each is a pure function of its flags and its files' bytes.

Text is always text: the spelling of a special token inside a document never becomes its id.
"""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from megatron_lite.flags.tokenizer import TokenizerConfig
from megatron_lite.messages import UserError

PATH_FIELDS = ("vocab_file", "merge_file", "tokenizer_model")


class UnencodableText(UserError):
    """A fault of one text, and not of the tokenizer."""


class Tokenizer(ABC):
    reads: ClassVar[tuple[str, ...]]  # the fields of TokenizerConfig that have an effect
    exported_paths: ClassVar[dict[str, str]] = {}  # each path field, within an exported folder

    vocab_size: int  # unpadded
    eod: int
    pad: int | None = None  # only an id of its own, whose labels training masks
    start: tuple[int, ...] = ()  # what transformers would put before a prompt, and `encode` omits

    def __init__(self, config: TokenizerConfig, files: dict[str, bytes]) -> None:
        self.config, self.files = config, files

    @classmethod
    @abstractmethod
    def read_files(cls, config: TokenizerConfig) -> dict[str, bytes]:
        """The files that the flags point to, under the names that they are exported by."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abstractmethod
    def _encode(self, text: str) -> np.ndarray: ...

    @abstractmethod
    def _tokens(self) -> Iterable[str]:
        """Each token's spelling, in the order of the ids."""

    def encode(self, text: str) -> list[int]:
        return self.encode_array(text).tolist()

    def encode_array(self, text: str) -> np.ndarray:
        try:
            text.encode()
        except UnicodeEncodeError:  # JSON can spell half a surrogate pair; it becomes U+FFFD
            text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return self._encode(text)

    def fit_within(self, rows: int) -> None:  # noqa: B027
        """Leave out ids past a model's last row, if no text can give them."""

    @cached_property
    def fingerprint(self) -> str:
        """The identity of the mapping from tokens to ids, wherever its files lie."""
        return hashlib.sha256(json.dumps(list(self._tokens())).encode()).hexdigest()[:16]

    @property
    def name(self) -> str:
        source = self.config.vocab_file or self.config.tokenizer_model
        origin = f" from {source}" if source else ""
        return f"{self.config.tokenizer_type}{origin} ({self.vocab_size:,} tokens)"

    @property
    def settings(self) -> dict[str, Any]:
        """The flags that are set and have an effect, as JSON holds them."""
        values = {name: getattr(self.config, name) for name in ("tokenizer_type", *self.reads)}
        return json.loads(json.dumps({k: v for k, v in values.items() if v}, default=str))

    def export(self) -> tuple[dict[str, Any], dict[str, bytes]]:
        """Settings, and files by name, from which `restore_tokenizer` builds it again."""
        return self.settings | self.exported_paths, dict(self.files)
