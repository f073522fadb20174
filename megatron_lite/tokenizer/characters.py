"""One token for each character: the vocabulary that nanoGPT keeps in a folder's meta.pkl.

That pickle is read as plain data, with nothing imported or called. Checkpoints hold it as JSON.
"""

import io
import json
import pickle
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, NoReturn

import msgspec
import numpy as np

from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.limits import SETTINGS_BYTES, parse_json
from megatron_lite.messages import UserError
from megatron_lite.pickle_cost import require_modest_pickle
from megatron_lite.storage import AnyPath, as_path
from megatron_lite.tokenizer.base import Tokenizer, UnencodableText
from megatron_lite.tokenizer.sources import read_file

META = "meta.pkl"
MOST_TOKENS = 2**16  # nanoGPT's files hold 16-bit ids
_JSON_FILE = "characters.json"
_JSON_VERSION = 1
_CHARACTERS_NAMED = 10  # in a message about unknown ones


class _CharactersFile(msgspec.Struct):
    """The content of a checkpoint's characters.json."""

    version: Literal[1]
    characters: list[Annotated[str, msgspec.Meta(min_length=1, max_length=1)]]  # by id


class CharacterTokenizer(Tokenizer):
    """A character-level tokenizer, as in nanoGPT's Shakespeare example, with no special tokens."""

    paths: ClassVar = {"tokenizer_model": _JSON_FILE}
    eod = -1  # no token ends a document

    def __init__(self, config: TokenizerConfig, files: dict[str, bytes]) -> None:
        super().__init__(config, files)
        try:
            content = msgspec.convert(parse_json(files[_JSON_FILE]), _CharactersFile)
        except (ValueError, KeyError, msgspec.ValidationError):
            raise UserError(
                f"{config.tokenizer_model} is not a list of characters in version {_JSON_VERSION}; "
                "copy it again, or upgrade megatron_lite"
            ) from None
        self.characters = content.characters
        self.vocab_size = len(self.characters)
        code_points = [ord(character) for character in self.characters]
        self._id_of_code_point = np.full(sys.maxunicode + 1, -1, np.int32)
        self._id_of_code_point[code_points] = range(self.vocab_size)

    @classmethod
    def of(cls, characters: list[str]) -> "CharacterTokenizer":
        """The tokenizer whose ids stand for these characters, in this order."""
        config = TokenizerConfig(tokenizer_type=cls.__name__, tokenizer_model=META)
        return cls(config, _as_files(characters))

    @classmethod
    def read_files(cls, config: TokenizerConfig) -> dict[str, bytes]:
        path = as_path(config.tokenizer_model or "")
        if path.name == META:
            return _as_files(read_meta(path).characters)
        return {_JSON_FILE: read_file(path, "the list of characters")}

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self.characters[token] for token in ids)

    def _encode(self, text: str) -> np.ndarray:
        code_points = np.frombuffer(text.encode("utf-32-le"), "<u4")
        ids = self._id_of_code_point[code_points]
        unknown = np.unique(code_points[ids < 0]).tolist()
        if unknown:
            raise UnencodableText(
                f"the text has {_name_characters(unknown)}, outside the {self.vocab_size} "
                "characters that the model knows; use only those of its training text"
            )
        return ids

    def vocabulary(self) -> Iterable[str]:
        return self.characters


def _name_characters(code_points: list[int]) -> str:
    """List the first few of some characters for a message, each with its code point."""
    named = code_points[:_CHARACTERS_NAMED]
    text = ", ".join(f"{chr(point)!r} (U+{point:04X})" for point in named)
    if len(code_points) > len(named):
        text += f" and {len(code_points) - len(named)} more"
    return text


def _as_files(characters: Sequence[str] | None) -> dict[str, bytes]:
    """The files in which a checkpoint holds these characters, by name."""
    return {_JSON_FILE: json.dumps({"version": _JSON_VERSION, "characters": characters}).encode()}


class Meta(NamedTuple):
    """What nanoGPT's meta.pkl says about a vocabulary."""

    vocab_size: int
    characters: list[str] | None  # by id; None unless every token is one character


class _PlainDataUnpickler(pickle.Unpickler):
    """An unpickler that refuses every class and function, and so can run no code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        qualified_name = f"{module}.{name}"
        raise pickle.UnpicklingError(f"it would run {qualified_name[:80]!r}")


def read_meta(path: AnyPath) -> Meta:
    """Read the vocabulary in a meta.pkl, without running any code that the pickle names."""
    content = read_file(path, "--data-dir", SETTINGS_BYTES)
    try:
        require_modest_pickle(content)
        return _parse_meta(_PlainDataUnpickler(io.BytesIO(content)).load())
    except Exception as error:  # a damaged pickle can raise anything
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:120]
        raise UserError(
            f"{path} is not a vocabulary ({cause}); write vocab_size and itos as plain numbers "
            "and strings, as tools/prepare_text.py does"
        ) from None


def _parse_meta(meta: Any) -> Meta:
    """The vocabulary in an unpickled meta.pkl, whose "itos" maps each id to its string."""
    size = meta["vocab_size"] if "vocab_size" in meta else len(meta["itos"])
    if not isinstance(size, int) or not 1 < size <= MOST_TOKENS:
        raise ValueError(f"vocab_size is not from 2 to {MOST_TOKENS:,}")
    if "itos" not in meta:
        return Meta(size, None)
    tokens = [meta["itos"][number] for number in range(size)]
    if all(isinstance(token, str) and len(token) == 1 for token in tokens):
        return Meta(size, tokens)
    return Meta(size, None)


def meta_of(characters: Sequence[str]) -> bytes:
    """The content of the meta.pkl that nanoGPT would write for these characters."""
    itos = dict(enumerate(characters))
    stoi = {character: number for number, character in itos.items()}
    return pickle.dumps({"vocab_size": len(itos), "itos": itos, "stoi": stoi}, protocol=4)


def flags_of_folder(folder: AnyPath) -> dict[str, Any]:
    """The tokenizer flags that the files in a `--data-dir` imply, if they imply any."""
    if (folder / META).exists():
        meta = read_meta(folder / META)
        if meta.characters:
            return {"tokenizer_type": "CharacterTokenizer", "tokenizer_model": str(folder / META)}
        # NullTokenizer adds one id to --vocab-size.
        return {"tokenizer_type": "NullTokenizer", "vocab_size": meta.vocab_size - 1}
    vocab = folder / "vocab.json"
    merges = folder / "merges.txt"
    if vocab.exists() and merges.exists():
        return {"tokenizer_type": "GPT2BPETokenizer", "vocab_file": vocab, "merge_file": merges}
    return {}
