"""SentencePiece models, under each of Megatron's three names for them."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import ClassVar

import numpy as np

from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.messages import UserError
from megatron_lite.tokenizer.base import Tokenizer
from megatron_lite.tokenizer.sources import import_extra, refuse_rank_file


class SentencePieceTokenizer(Tokenizer):
    paths: ClassVar = {"tokenizer_model": "tokenizer.model"}
    options = ("legacy_tokenizer",)

    def __init__(self, config: TokenizerConfig, files: dict[str, bytes]) -> None:
        super().__init__(config, files)
        self._model = import_extra("sentencepiece", config.tokenizer_type).SentencePieceProcessor()
        self._add_bos = config.legacy_tokenizer and config.tokenizer_type == "Llama2Tokenizer"
        refuse_rank_file(files["tokenizer.model"], config.tokenizer_model)
        try:
            self._model.load_from_serialized_proto(files["tokenizer.model"])
        except (RuntimeError, ValueError, OSError):
            raise UserError(
                f"--tokenizer-model {config.tokenizer_model} is not a SentencePiece model; give "
                "one, or a model's folder with --tokenizer-type HuggingFaceTokenizer"
            ) from None
        self.vocab_size, self.eod = len(self._model), self._model.eos_id()
        if self.eod < 0 or (self._add_bos and self._model.bos_id() < 0):
            raise UserError(
                f"--tokenizer-model {config.tokenizer_model} has no token to "
                f"{'end' if self.eod < 0 else 'start'} a document; give a model that has one"
            )
        if self._model.pad_id() not in (-1, self.eod, self._model.bos_id()):
            self.pad = self._model.pad_id()

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        controls = filter(self._model.is_control, range(self.vocab_size))
        return {self._model.id_to_piece(number): number for number in controls}

    def decode(self, ids: Sequence[int]) -> str:
        return self._model.decode([int(token) for token in ids])

    def _encode(self, text: str) -> np.ndarray:
        return np.array(self._model.encode(text, add_bos=self._add_bos), np.int32)

    def _tokens(self) -> Iterable[str]:
        return self._model.id_to_piece(list(range(self.vocab_size)))
