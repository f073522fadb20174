"""One token for each character: the vocabulary that nanoGPT keeps in a folder's meta.pkl.

That pickle is read as plain data, with nothing imported or called. Checkpoints hold it as JSON.
"""

import io
import json
import pickle
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import numpy as np

from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.limits import SETTINGS_BYTES, parse_json, require_modest_pickle
from megatron_lite.messages import UserError
from megatron_lite.tokenizer.base import Tokenizer, UnencodableText
from megatron_lite.tokenizer.sources import read_file

META, EXPORTED, VERSION = "meta.pkl", "characters.json", 1
MOST_TOKENS = 2**16
_CHARACTERS_NAMED = 10


class CharacterTokenizer(Tokenizer):
    paths: ClassVar = {"tokenizer_model": EXPORTED}
    eod = -1  # no token ends a document

    def __init__(self, config: TokenizerConfig, files: dict[str, bytes]) -> None:
        super().__init__(config, files)
        try:
            content = parse_json(files[EXPORTED])
            if content["version"] != VERSION:
                raise ValueError
            self.characters: list[str] = content["characters"]
            self.vocab_size, self._ids = len(self.characters), np.full(0x110000, -1, np.int32)
            self._ids[list(map(ord, self.characters))] = range(self.vocab_size)
        except (ValueError, TypeError, LookupError):
            raise UserError(
                f"{config.tokenizer_model} is not a list of characters in version {VERSION}; "
                "copy it again, or upgrade megatron_lite"
            ) from None

    @classmethod
    def of(cls, characters: list[str]) -> "CharacterTokenizer":
        config = TokenizerConfig(tokenizer_type=cls.__name__, tokenizer_model=META)
        return cls(config, _exported(characters))

    @classmethod
    def read_files(cls, config: TokenizerConfig) -> dict[str, bytes]:
        path = Path(config.tokenizer_model or "")
        if path.name == META:
            return _exported(read_meta(path)[1])
        return {EXPORTED: read_file(path, "the list of characters")}

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self.characters[token] for token in ids)

    def _encode(self, text: str) -> np.ndarray:
        points = np.frombuffer(text.encode("utf-32-le"), "<u4")
        ids = self._ids[points]
        if unknown := np.unique(points[ids < 0]).tolist():
            names = [f"{chr(point)!r} (U+{point:04X})" for point in unknown[:_CHARACTERS_NAMED]]
            more = f" and {len(unknown) - len(names)} more" if len(unknown) > len(names) else ""
            raise UnencodableText(
                f"the text has {', '.join(names)}{more}, outside the {self.vocab_size} characters "
                "that the model knows; use only those of its training text"
            )
        return ids

    def _tokens(self) -> Iterable[str]:
        return self.characters


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it would run {f'{module}.{name}'[:80]!r}")


def read_meta(path: Path) -> tuple[int, list[str] | None]:
    """The size of the vocabulary, and its tokens if each is one character."""
    content = read_file(path, "--data-dir", SETTINGS_BYTES)
    try:
        require_modest_pickle(content)
        meta = _PlainData(io.BytesIO(content)).load()
        size = meta["vocab_size"] if "vocab_size" in meta else len(meta["itos"])
        if not isinstance(size, int) or not 1 < size <= MOST_TOKENS:
            raise ValueError(f"vocab_size is not from 2 to {MOST_TOKENS:,}")
        tokens = [meta["itos"][n] for n in range(size)] if "itos" in meta else [""]
    except Exception as error:  # a damaged pickle can raise anything
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:120]
        raise UserError(
            f"{path} is not a vocabulary ({cause}); write vocab_size and itos as plain numbers "
            "and strings, as tools/prepare_text.py does"
        ) from None
    return size, tokens if all(isinstance(t, str) and len(t) == 1 for t in tokens) else None


def meta_of(characters: Sequence[str]) -> bytes:
    itos = dict(enumerate(characters))
    stoi = {character: number for number, character in itos.items()}
    return pickle.dumps({"vocab_size": len(itos), "itos": itos, "stoi": stoi}, protocol=4)


def flags_of_folder(folder: Path) -> dict[str, Any]:
    """The tokenizer flags that a `--data-dir` stands for; none if it does not say."""
    vocab, merges = folder / "vocab.json", folder / "merges.txt"
    if (folder / META).exists():
        size, characters = read_meta(folder / META)
        if characters:
            return {"tokenizer_type": "CharacterTokenizer", "tokenizer_model": str(folder / META)}
        return {"tokenizer_type": "NullTokenizer", "vocab_size": size - 1}
    if vocab.exists() and merges.exists():
        return {"tokenizer_type": "GPT2BPETokenizer", "vocab_file": vocab, "merge_file": merges}
    return {}


def _exported(characters: Sequence[str] | None) -> dict[str, bytes]:
    return {EXPORTED: json.dumps({"version": VERSION, "characters": characters}).encode()}
