"""SentencePiece models, under each of Megatron's three names for them.

See Kudo and Richardson, "SentencePiece: A simple and language independent subword tokenizer and
detokenizer for Neural Text Processing" (https://arxiv.org/abs/1808.06226).
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import ClassVar

import numpy as np

from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.messages import UserError
from megatron_lite.tokenizer.base import Tokenizer
from megatron_lite.tokenizer.extras import import_extra
from megatron_lite.tokenizer.sources import refuse_rank_file

_NO_TOKEN = -1  # SentencePiece's id for a special token that a model lacks


class SentencePieceTokenizer(Tokenizer):
    """A tokenizer that the `sentencepiece` library runs, from a tokenizer.model.

    As in Megatron, only Llama2Tokenizer with --legacy-tokenizer puts BOS before each text.
    """

    paths: ClassVar = {"tokenizer_model": "tokenizer.model"}
    options = ("legacy_tokenizer",)

    def __init__(self, config: TokenizerConfig, files: dict[str, bytes]) -> None:
        super().__init__(config, files)
        sentencepiece = import_extra("sentencepiece", config.tokenizer_type)
        refuse_rank_file(files["tokenizer.model"], config.tokenizer_model)
        self._model = sentencepiece.SentencePieceProcessor()
        try:
            self._model.load_from_serialized_proto(files["tokenizer.model"])
        except (RuntimeError, ValueError, OSError):
            raise UserError(
                f"--tokenizer-model {config.tokenizer_model} is not a SentencePiece model; give "
                "one, or a model's folder with --tokenizer-type HuggingFaceTokenizer"
            ) from None
        self._add_bos = config.legacy_tokenizer and config.tokenizer_type == "Llama2Tokenizer"
        self.vocab_size = len(self._model)
        self.eod = self._model.eos_id()
        if self.eod == _NO_TOKEN:
            raise self._lacks_token_to("end")
        if self._add_bos and self._model.bos_id() == _NO_TOKEN:
            raise self._lacks_token_to("start")
        if self._model.pad_id() not in (_NO_TOKEN, self.eod, self._model.bos_id()):
            self.pad = self._model.pad_id()

    def _lacks_token_to(self, verb: str) -> UserError:
        return UserError(
            f"--tokenizer-model {self.config.tokenizer_model} has no token to {verb} a document; "
            "give a model that has one"
        )

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        control_ids = filter(self._model.is_control, range(self.vocab_size))
        return {self._model.id_to_piece(token): token for token in control_ids}

    def decode(self, ids: Sequence[int]) -> str:
        return self._model.decode([int(token) for token in ids])

    def _encode(self, text: str) -> np.ndarray:
        return np.array(self._model.encode(text, add_bos=self._add_bos), np.int32)

    def vocabulary(self) -> Iterable[str]:
        return self._model.id_to_piece(list(range(self.vocab_size)))
