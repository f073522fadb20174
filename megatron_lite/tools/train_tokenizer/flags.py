"""The flags of the tool that trains a tokenizer."""

import os
import re
from dataclasses import dataclass

from megatron_lite.arguments.flag import REQUIRED, flag
from megatron_lite.arguments.flags.overwrite import OVERWRITE
from megatron_lite.messages import UserError
from megatron_lite.storage import AnyPath

END_OF_DOCUMENT = "<|endoftext|>"
_ROLE_TOKENS = ("<|system|>", "<|user|>", "<|assistant|>")  # of the default chat template
_BYTE_TOKENS = 256
_BYTE_SPELLING = re.compile("<0x[0-9A-Fa-f]{2}>")  # which is decoded as that byte


@dataclass(frozen=True, kw_only=True)
class VocabularyConfig:
    """The tokenizer to train."""

    output: AnyPath = flag(REQUIRED, "the folder to write, which must hold no other tokenizer")
    overwrite: bool = flag(False, OVERWRITE)
    vocab_size: int = flag(
        32768, "the number of tokens, with the 256 bytes and the special tokens", at_most=2**24
    )
    special_tokens: tuple[str, ...] = flag(
        (), "special tokens to add after the end-of-document token and those of the chat roles"
    )
    byte_level: bool = flag(
        False,
        "merge bytes within Qwen2's words, and not characters; llama.cpp's converter refuses such "
        "a tokenizer",
    )
    sample_mb: int = flag(
        200, "the most megabytes of text to learn from, drawn from all the corpus", at_least=1
    )

    def __post_init__(self) -> None:
        if self.vocab_size < self.min_vocab_size:
            raise UserError(
                f"--vocab-size must be at least {self.min_vocab_size}, for bytes and special tokens"
            )
        if any(len(token) < 2 or token.isalpha() for token in self.special_tokens):
            raise UserError("--special-tokens must differ from ordinary ones; write <|name|>")
        for token in self.special_tokens:
            if _BYTE_SPELLING.fullmatch(token) and not self.byte_level:
                raise UserError(f"--special-tokens {token} is the name of a byte; write <|name|>")
            try:
                token.encode()
            except UnicodeEncodeError:
                raise UserError(
                    f"--special-tokens {os.fsencode(token)!r} is not text in this locale; "
                    "type it as UTF-8, and set LC_ALL=C.UTF-8"
                ) from None

    @property
    def all_special_tokens(self) -> list[str]:
        """The end-of-document token, the chat roles and `--special-tokens`, in the order of ids."""
        return list(dict.fromkeys([END_OF_DOCUMENT, *_ROLE_TOKENS, *self.special_tokens]))

    @property
    def min_vocab_size(self) -> int:
        """The size of the vocabulary before any merge is learned."""
        return _BYTE_TOKENS + len(self.all_special_tokens)
