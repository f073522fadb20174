"""A Hugging Face tokenizer, from a tokenizer.json and the settings that name its end token."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import ClassVar

import numpy as np

from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.files import decode
from megatron_lite.limits import parse_json
from megatron_lite.messages import UserError
from megatron_lite.tokenizer import folder
from megatron_lite.tokenizer.base import Tokenizer
from megatron_lite.tokenizer.folder import GENERATION, MODEL, ROLES, SETTINGS
from megatron_lite.tokenizer.sources import import_extra

_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
_STRETCH, _OVERLAP = 2**20, 64
_BETWEEN_WORDS = re.compile(r"(?<=\w) \w")


class HuggingFaceTokenizer(Tokenizer):
    paths: ClassVar = {"tokenizer_model": "."}
    options = ("tokenizer_hf_include_special_tokens", "legacy_tokenizer")

    def __init__(self, config: TokenizerConfig, files: dict[str, bytes]) -> None:
        super().__init__(config, files)
        library = import_extra("tokenizers", config.tokenizer_type)
        try:
            self._model = library.Tokenizer.from_str(decode(files[MODEL]))
            self.hf_settings = parse_json(files.get(SETTINGS, b"{}"))
            # Checkpoints of the first release have this file too, and it outranks the other.
            older = parse_json(files.get("special_tokens_map.json", b"{}"))
            self.hf_settings |= {role: token for role, token in older.items() if token}
            self.role_names = {
                role: token["content"] if isinstance(token, dict) else token
                for role in ROLES
                if (token := self.hf_settings.get(role))
            }
            ids = {role: self._model.token_to_id(name) for role, name in self.role_names.items()}
            own = self.hf_settings.get("chat_template")
            if isinstance(own, list):
                own = {each["name"]: each["template"] for each in own}.get("default")
            stops = parse_json(files.get(GENERATION, b"{}")).get("eos_token_id")
            self._stops = [] if stops is None else np.ravel(stops).astype(int).tolist()
        except Exception as error:  # the library raises nothing narrower
            raise folder.unreadable(config.tokenizer_model, error) from None
        self._model.no_padding()
        self._model.no_truncation()
        self._model.encode_special_tokens = True
        self.vocab_size = self._all_ids = max(self._model.get_vocab().values(), default=0) + 1
        eod, pad = ids.get("eos_token"), ids.get("pad_token")
        if eod is None:  # GPT-2's files, for one, leave it to the default of a Python class
            added = self._model.get_added_tokens_decoder()
            usual = [number for number, token in added.items() if token.content in _USUAL_ENDS]
            if len(usual) != 1:
                raise UserError(
                    f"--tokenizer-model {config.tokenizer_model} does not say which token ends a "
                    'document; set "eos_token" in a tokenizer_config.json beside its file'
                )
            eod = usual[0]
        self.eod, self.pad = eod, None if pad in (eod, ids.get("bos_token")) else pad
        self.own_template = own
        if not config.chat_template:
            self.template_name = f"the chat template of {config.tokenizer_model}"

    @classmethod
    def read_files(cls, config: TokenizerConfig) -> dict[str, bytes]:
        return folder.resolve(config.tokenizer_model or "")

    def ending_with(self, eod: int) -> "HuggingFaceTokenizer":
        """A copy with another end of document."""
        settings = parse_json(self.files[SETTINGS]) | {"eos_token": self._model.id_to_token(eod)}
        return type(self)(self.config, self.files | {SETTINGS: folder.as_json(settings)})

    @property
    def adds_special(self) -> bool:
        return self.config.tokenizer_hf_include_special_tokens or self.config.legacy_tokenizer

    @property
    def omitted(self) -> list[int]:
        """What transformers would put around any text, and `encode` does not."""
        return [] if self.adds_special else self._model.encode("").ids

    @property
    def bos(self) -> int | None:
        """The first release's checkpoints may hold one that is not marked as special."""
        return self._model.token_to_id(self.role_names.get("bos_token", ""))

    @property
    def start(self) -> list[int]:
        return self.omitted[:1] if self.omitted[:1] == [self.bos] else []

    @property
    def stops(self) -> list[int]:
        return [n for n in dict.fromkeys([*self._stops, self.eod]) if 0 <= n < self.vocab_size]

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        added = self._model.get_added_tokens_decoder()
        return {token.content: number for number, token in added.items() if token.special}

    def _encode_with_special(self, text: str) -> np.ndarray:
        self._model.encode_special_tokens = False
        try:
            return self._encode(text)
        finally:
            self._model.encode_special_tokens = True

    def decode(self, ids: Sequence[int]) -> str:
        return self._model.decode([int(token) for token in ids], skip_special_tokens=False)

    def fit_within(self, rows: int) -> None:
        added = self._model.get_added_tokens_decoder()  # Gemma 3's last is for images
        surplus = range(rows, self.vocab_size)
        if surplus and self.eod < rows and all(n in added and added[n].special for n in surplus):
            self.vocab_size = rows

    def _encode(self, text: str) -> np.ndarray:
        """The library needs over 100 bytes a character, so long texts go in stretches.

        Each starts between words, after some of the text before it, whose ids are then dropped.
        """
        stretches: list[np.ndarray] = []
        start = 0
        while start < len(text) or not stretches:
            seam = _BETWEEN_WORDS.search(text, start + _STRETCH)
            end = seam.start() if seam else len(text)
            before = text[max(0, start - _OVERLAP) : start]
            ids, known = self._ids(before + text[start:end]), self._ids(before) if start else []
            if ids[: len(known)] != known:  # tokens span words, or one is added at the end
                return np.array(self._ids(text), np.int32)
            stretches.append(np.array(ids[len(known) :], np.int32))
            start = end
        return np.concatenate(stretches)

    def _ids(self, text: str) -> list[int]:
        return self._model.encode(text, add_special_tokens=self.adds_special).ids

    def _tokens(self) -> Iterable[str]:
        return map(self._model.id_to_token, range(self._all_ids))
