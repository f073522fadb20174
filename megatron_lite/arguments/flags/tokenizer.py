"""The tokenizer's flags, shared by preprocessing and training."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_lite.arguments.flag import check_values, defaults_of, flag
from megatron_lite.messages import UserError

TOKENIZER_TYPES = (
    "GPT2BPETokenizer",
    "HuggingFaceTokenizer",
    "SentencePieceTokenizer",
    "GPTSentencePieceTokenizer",
    "Llama2Tokenizer",
    "TikTokenizer",
    "NullTokenizer",
)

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
    """Tokenizer."""

    tokenizer_type: str = flag("GPT2BPETokenizer", "kind of tokenizer", choices=TOKENIZER_TYPES)
    vocab_file: Path | None = flag(
        None, "vocab.json of GPT2BPETokenizer; with no files, GPT-2's come from the hub"
    )
    merge_file: Path | None = flag(None, "merges.txt of GPT2BPETokenizer")
    tokenizer_model: str | None = flag(
        None, "a SentencePiece model, a TikTokenizer vocabulary, or a Hugging Face folder or name"
    )
    vocab_size: int | None = flag(
        None,
        "NullTokenizer: the ids before the end of document; TikTokenizer: the ids to keep",
        at_least=1,
        below=2**31,
    )
    null_tokenizer_eod_id: int | None = flag(
        None, "NullTokenizer's end of document, if not its last id", at_least=0
    )
    null_tokenizer_pad_id: int | None = flag(
        None, "an id of NullTokenizer whose labels have no loss", at_least=0, off={"-1": None}
    )
    tiktoken_pattern: str = flag("v2", "how TikTokenizer splits words", choices=("v1", "v2"))
    tiktoken_num_special_tokens: int = flag(
        1000, "ids that TikTokenizer reserves before its vocabulary", at_least=1, at_most=2**20
    )
    tiktoken_special_tokens: tuple[str, ...] | None = flag(
        None,
        "names of the first reserved ids; </s> ends a document",
        names=("--tiktoken-special-tokens", "--tokenizer-special-tokens"),
    )
    tokenizer_hf_include_special_tokens: bool = flag(
        False, "let HuggingFaceTokenizer add its own start and end tokens to each document"
    )
    legacy_tokenizer: bool = flag(
        False, "as older Megatron: Llama2Tokenizer and HuggingFaceTokenizer add start tokens"
    )
    chat_template: str | None = flag(
        None, "a Jinja template for conversations, or its file, in place of the tokenizer's own"
    )

    def __post_init__(self) -> None:
        check_values(self, "CharacterTokenizer")  # which --data-dir brings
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


def tokenizer_flags_in(given: dict[str, Any]) -> dict[str, Any]:
    return {name: given[name] for name in defaults_of(TokenizerConfig) if name in given}
