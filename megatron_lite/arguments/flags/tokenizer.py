"""The tokenizer's flags, shared by preprocessing and training."""

from dataclasses import dataclass
from typing import Any

from megatron_lite.arguments.flag import check_values, defaults_of, flag
from megatron_lite.messages import UserError
from megatron_lite.storage import AnyPath

TOKENIZER_TYPES = (
    "GPT2BPETokenizer",
    "HuggingFaceTokenizer",
    "SentencePieceTokenizer",
    "GPTSentencePieceTokenizer",
    "Llama2Tokenizer",
    "TikTokenizer",
    "NullTokenizer",
)

# Megatron's tokenizer flags that set nothing here, in the notation of `megatron_flags.py`.
NO_EFFECT = {
    "Hugging Face tokenizers are always the fast ones": (
        "--tokenizer-hf-use-fast --tokenizer-hf-no-use-fast"
    ),
    "only tools/preprocess_data.py tokenizes a corpus": "--use-gigatoken",
    "padding takes no probability": "--no-pad-vocab-size --disable-pad-vocab-size",
    "no code from a model's repository is ever run": "--trust-remote-code",
}
REFUSED = {
    "it adds tokens that the vocabulary does not have": (
        "--vocab-extra-ids=0 --tokenizer-sentencepiece-legacy"
    ),
    "SentencePiece treats spaces as its model says": """
        --no-tokenizer-sentencepiece-ignore-extra-whitespaces
        --disable-tokenizer-sentencepiece-ignore-extra-whitespaces
    """,
    "--tokenizer-type alone chooses the tokenizer": "--tokenizer-metadata=",
}


@dataclass(frozen=True, kw_only=True)
class TokenizerConfig:
    """The tokenizer and its files."""

    tokenizer_type: str = flag("GPT2BPETokenizer", "kind of tokenizer", choices=TOKENIZER_TYPES)
    vocab_file: AnyPath | None = flag(
        None,
        "the vocab.json of GPT2BPETokenizer; without it and --merge-file, GPT-2's own files come "
        "from the Hugging Face hub",
    )
    merge_file: AnyPath | None = flag(
        None, "the merges.txt of GPT2BPETokenizer, with its BPE merges"
    )
    tokenizer_model: str | None = flag(
        None,
        "the tokenizer's file: a SentencePiece model, a TikTokenizer vocabulary, or a Hugging Face "
        "folder or hub name",
    )
    vocab_size: int | None = flag(
        None,
        "for NullTokenizer, the number of ids before its end-of-document id; for TikTokenizer, the "
        "number of ids to keep",
        at_least=1,
        below=2**31,
    )
    null_tokenizer_eod_id: int | None = flag(
        None, "NullTokenizer's end-of-document id; by default its last id", at_least=0
    )
    null_tokenizer_pad_id: int | None = flag(
        None,
        "NullTokenizer's padding id; labels that equal it are masked from the loss",
        at_least=0,
        off={"-1": None},
    )
    tiktoken_pattern: str = flag(
        "v2",
        "which of Megatron's regular expressions TikTokenizer splits text by, before BPE",
        choices=("v1", "v2"),
    )
    tiktoken_num_special_tokens: int = flag(
        1000,
        "ids that TikTokenizer reserves for special tokens, before its vocabulary",
        at_least=1,
        at_most=2**20,
    )
    tiktoken_special_tokens: tuple[str, ...] | None = flag(
        None,
        "names of TikTokenizer's first special tokens; </s> ends a document",
        names=("--tiktoken-special-tokens", "--tokenizer-special-tokens"),
    )
    tokenizer_hf_include_special_tokens: bool = flag(
        False, "let HuggingFaceTokenizer add its own start and end tokens to each document"
    )
    legacy_tokenizer: bool = flag(
        False, "Llama2Tokenizer and HuggingFaceTokenizer add start tokens, as in older Megatron"
    )
    chat_template: str | None = flag(
        None, "a Jinja template for conversations, or its file, in place of the tokenizer's own"
    )

    def __post_init__(self) -> None:
        check_values(self, "CharacterTokenizer")  # which only a --data-dir brings
        self._require_vocabulary()
        kind = self.tokenizer_type
        if self.tiktoken_special_tokens and kind != "TikTokenizer":
            raise UserError(
                f"--tokenizer-special-tokens cannot add tokens to {kind}; "
                "add them to the tokenizer's files, and remove the flag"
            )
        if self.legacy_tokenizer and kind == "SentencePieceTokenizer":
            raise UserError(
                f"--legacy-tokenizer is refused with {kind}: it adds tokens that the vocabulary "
                "does not have; remove it, or use GPTSentencePieceTokenizer"
            )

    def _require_vocabulary(self) -> None:
        """Refuse flags that do not give this kind of tokenizer its vocabulary."""
        kind = self.tokenizer_type
        if kind == "GPT2BPETokenizer":
            if bool(self.vocab_file) != bool(self.merge_file):
                raise UserError("give both --vocab-file and --merge-file, or neither for GPT-2's")
            if self.tokenizer_model and not self.vocab_file:
                raise UserError(
                    f"{kind} does not read --tokenizer-model; give the model's --tokenizer-type, "
                    "such as HuggingFaceTokenizer or SentencePieceTokenizer"
                )
        elif kind == "NullTokenizer":
            if not self.vocab_size:
                raise UserError(f"--tokenizer-type {kind} needs --vocab-size")
        elif not self.tokenizer_model:
            raise UserError(f"--tokenizer-type {kind} needs --tokenizer-model")


def tokenizer_flags_in(given: dict[str, Any]) -> dict[str, Any]:
    """Pick the tokenizer's flags out of all the flags that were given."""
    return {name: given[name] for name in defaults_of(TokenizerConfig) if name in given}
