"""Megatron's NullTokenizer, for text that is already token ids."""

from collections.abc import Iterable, Sequence

import numpy as np

from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.messages import UserError
from megatron_lite.tokenizer.base import Tokenizer, UnencodableText

_MOST_DIGITS = 20  # in an id; Python refuses to convert a very long number


class NullTokenizer(Tokenizer):
    """Reads text as decimal ids separated by spaces, from 0 up to and including --vocab-size.

    As in Megatron, that last id is the default end of a document.
    """

    options = ("vocab_size", "null_tokenizer_eod_id", "null_tokenizer_pad_id")

    def __init__(self, config: TokenizerConfig, files: dict[str, bytes]) -> None:
        super().__init__(config, files)
        self._last_id = config.vocab_size or 0
        self.vocab_size = self._last_id + 1
        self.pad = config.null_tokenizer_pad_id
        if config.null_tokenizer_eod_id is None:
            self.eod = self._last_id
        else:
            self.eod = config.null_tokenizer_eod_id
        if self.eod > self._last_id:
            raise UserError(
                f"--null-tokenizer-eod-id {self.eod} is no id; give 0 to {self._last_id}"
            )

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(str(int(token)) for token in ids)

    def extends(self, other: Tokenizer) -> bool:
        return isinstance(other, NullTokenizer) and self.vocab_size >= other.vocab_size

    def _encode(self, text: str) -> np.ndarray:
        words = text.split()
        for word in words:
            if not word.isdecimal() or len(word) > _MOST_DIGITS or int(word) > self._last_id:
                raise UnencodableText(
                    f"NullTokenizer reads ids from 0 to --vocab-size {self._last_id}, "
                    f"not {word[:30]!r}"
                )
        return np.fromiter(map(int, words), np.int32, len(words))

    def vocabulary(self) -> Iterable[str]:
        """One phrase that stands for all the ids in the fingerprint, since they spell nothing."""
        return [f"the numbers up to {self._last_id}"]
