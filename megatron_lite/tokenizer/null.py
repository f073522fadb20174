"""Text that is already token ids, separated by spaces."""

from collections.abc import Iterable, Sequence

import numpy as np

from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.messages import UserError
from megatron_lite.tokenizer.base import Tokenizer, UnencodableText


class NullTokenizer(Tokenizer):
    options = ("vocab_size", "null_tokenizer_eod_id", "null_tokenizer_pad_id")

    def __init__(self, config: TokenizerConfig, files: dict[str, bytes]) -> None:
        super().__init__(config, files)
        self._last = config.vocab_size or 0
        self.vocab_size, end = self._last + 1, config.null_tokenizer_eod_id
        self.eod, self.pad = self._last if end is None else end, config.null_tokenizer_pad_id
        if self.eod > self._last:
            raise UserError(f"--null-tokenizer-eod-id {end} is no id; give 0 to {self._last}")

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(str(int(token)) for token in ids)

    def extends(self, other: Tokenizer) -> bool:
        return isinstance(other, NullTokenizer) and self.vocab_size >= other.vocab_size

    def _encode(self, text: str) -> np.ndarray:
        words = text.split()
        for word in words:
            if not word.isdecimal() or len(word) > 20 or int(word) > self._last:
                raise UnencodableText(
                    f"NullTokenizer reads ids from 0 to --vocab-size {self._last}, "
                    f"not {word[:30]!r}"
                )
        return np.fromiter(map(int, words), np.int32, len(words))

    def _tokens(self) -> Iterable[str]:
        return [f"the numbers up to {self._last}"]
