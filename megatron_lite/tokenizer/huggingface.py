"""A Hugging Face tokenizer, from a tokenizer.json and the settings that name its special tokens."""

import os
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.files import decode
from megatron_lite.limits import parse_json
from megatron_lite.messages import UserError
from megatron_lite.tokenizer import folder
from megatron_lite.tokenizer.base import Tokenizer
from megatron_lite.tokenizer.extras import import_extra
from megatron_lite.tokenizer.folder import GENERATION, MODEL, ROLES, SETTINGS

PARALLELISM = "TOKENIZERS_PARALLELISM"  # the variable that turns the library's threads off
_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")

# The `tokenizers` library needs over 100 bytes of memory for a character, so a long text is
# encoded in chunks. Each starts between two words, and gets some of the text before it as context.
_CHUNK_CHARACTERS = 2**20
_CONTEXT_CHARACTERS = 64
_BETWEEN_WORDS = re.compile(r"(?<=\w) \w")


class HuggingFaceTokenizer(Tokenizer):
    """A tokenizer that the `tokenizers` library runs, from the files of `folder.resolve`."""

    paths: ClassVar = {"tokenizer_model": "."}
    options = ("tokenizer_hf_include_special_tokens", "legacy_tokenizer")

    def __init__(self, config: TokenizerConfig, files: dict[str, bytes]) -> None:
        super().__init__(config, files)
        tokenizers = import_extra("tokenizers", config.tokenizer_type)
        try:
            self._model = tokenizers.Tokenizer.from_str(decode(files[MODEL]))
            self.hf_settings = parse_json(files.get(SETTINGS, b"{}"))
            self.role_names = {
                role: self.hf_settings[role] for role in ROLES if self.hf_settings.get(role)
            }
            ids = {role: self._model.token_to_id(name) for role, name in self.role_names.items()}
            self.own_template = _templates(self.hf_settings).get("default")
            self.own_tool_template = _templates(self.hf_settings).get("tool_use")
            self._stops = _stop_ids(parse_json(files.get(GENERATION, b"{}")))
        except Exception as error:  # the library raises nothing narrower
            raise folder.unreadable(config.tokenizer_model, error) from None
        self._model.no_padding()
        self._model.no_truncation()
        self._model.encode_special_tokens = True  # which means: encode their spelling as text

        self._num_ids = max(self._model.get_vocab().values(), default=0) + 1
        self.vocab_size = self._num_ids  # until `fit_within` lowers it
        eod = ids.get("eos_token")
        self.eod = self._usual_end_token() if eod is None else eod
        pad = ids.get("pad_token")
        if pad not in (self.eod, ids.get("bos_token")):
            self.pad = pad
        if not config.chat_template:
            self.template_name = f"the chat template of {config.tokenizer_model}"

    def _usual_end_token(self) -> int:
        """The one added token that is spelled like an end of text, for settings that name none.

        GPT-2's files, for one, leave the end token to the default of a Python class.
        """
        added = self._model.get_added_tokens_decoder()
        usual = [number for number, token in added.items() if token.content in _USUAL_END_TOKENS]
        if len(usual) != 1:
            raise UserError(
                f"--tokenizer-model {self.config.tokenizer_model} does not say which token ends a "
                'document; set "eos_token" in a tokenizer_config.json beside its file'
            )
        return usual[0]

    @classmethod
    def read_files(cls, config: TokenizerConfig) -> dict[str, bytes]:
        return folder.resolve(config.tokenizer_model or "")

    def ending_with(self, eod: int) -> "HuggingFaceTokenizer":
        """A copy of this tokenizer that ends documents with the token `eod`."""
        settings = self.hf_settings | {"eos_token": self._model.id_to_token(eod)}
        return type(self)(self.config, self.files | {SETTINGS: folder.as_json(settings)})

    @property
    def adds_special(self) -> bool:
        """Whether `encode` puts BOS and the like around a text, as transformers does."""
        return self.config.tokenizer_hf_include_special_tokens or self.config.legacy_tokenizer

    @property
    def omitted(self) -> list[int]:
        """The ids that transformers would put around any text, and that `encode` does not."""
        if self.adds_special:
            return []
        return self._model.encode("").ids

    @property
    def bos(self) -> int | None:
        """The id of the BOS token, whether or not tokenizer.json marks it as special."""
        return self._model.token_to_id(self.role_names.get("bos_token", ""))

    @property
    def start(self) -> list[int]:
        omitted = self.omitted
        if omitted and omitted[0] == self.bos:
            return [omitted[0]]
        return []

    @property
    def stops(self) -> list[int]:
        distinct = dict.fromkeys([*self._stops, self.eod])
        return [token for token in distinct if 0 <= token < self.vocab_size]

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        added = self._model.get_added_tokens_decoder()
        return {token.content: number for number, token in added.items() if token.special}

    def fit_within(self, rows: int) -> None:
        # Gemma 3's last token, for one, stands for images and has no row in its text models.
        added = self._model.get_added_tokens_decoder()
        surplus = range(rows, self.vocab_size)
        are_all_special = all(number in added and added[number].special for number in surplus)
        if surplus and are_all_special and self.eod < rows:
            self.vocab_size = rows

    def vocabulary(self) -> Iterable[str]:
        return map(self._model.id_to_token, range(self._num_ids))

    def decode(self, ids: Sequence[int]) -> str:
        return self._model.decode([int(token) for token in ids], skip_special_tokens=False)

    def _encode_with_special(self, text: str) -> np.ndarray:
        self._model.encode_special_tokens = False
        try:
            return self._encode(text)
        finally:
            self._model.encode_special_tokens = True

    def _encode(self, text: str) -> np.ndarray:
        """Encode a text in chunks, or at once if a chunk's context shows that ids may differ."""
        end = _chunk_end(text, 0)
        chunks = [np.array(self._encode_at_once(text[:end]), np.int32)]
        while end < len(text):
            start = end
            end = _chunk_end(text, start)
            context = text[max(0, start - _CONTEXT_CHARACTERS) : start]
            context_ids = self._encode_at_once(context)
            ids = self._encode_at_once(context + text[start:end])
            if ids[: len(context_ids)] != context_ids:
                # Tokens span words, or the tokenizer adds one at the end of each text.
                return np.array(self._encode_at_once(text), np.int32)
            chunks.append(np.array(ids[len(context_ids) :], np.int32))
        return np.concatenate(chunks)

    def _encode_at_once(self, text: str) -> list[int]:
        # The call for batches is a fifth quicker, since it tracks no offsets. But unless it is told
        # not to, it starts a thread for each core, and then warns in each forked process.
        if os.environ.get(PARALLELISM) == "false":
            (encoded,) = self._model.encode_batch_fast([text], add_special_tokens=self.adds_special)
            return encoded.ids
        return self._model.encode(text, add_special_tokens=self.adds_special).ids


def _chunk_end(text: str, start: int) -> int:
    """Where the chunk from `start` ends: between two words, or else at the end of the text."""
    space = _BETWEEN_WORDS.search(text, start + _CHUNK_CHARACTERS)
    return space.start() if space else len(text)


def _templates(settings: dict[str, Any]) -> dict[str, str | None]:
    """The chat templates in a tokenizer_config.json, by name. An only one is named "default"."""
    templates = settings.get("chat_template")
    if not isinstance(templates, list):
        return {"default": templates}
    return {entry["name"]: entry["template"] for entry in templates}


def _stop_ids(generation_config: dict[str, Any]) -> list[int]:
    """The ids that end generation, which a generation_config.json gives as one or as a list."""
    stops = generation_config.get("eos_token_id")
    if stops is None:
        return []
    return np.ravel(stops).astype(int).tolist()
