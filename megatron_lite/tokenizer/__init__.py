"""Tokenizers, for preprocessing and training alike: built from flags or from a checkpoint."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron_lite.arguments.flag import flags_of, names_of
from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.messages import UserError, log
from megatron_lite.tokenizer.base import PATH_FIELDS, Tokenizer
from megatron_lite.tokenizer.bpe import GPT2BPETokenizer, TikTokenizer
from megatron_lite.tokenizer.characters import CharacterTokenizer
from megatron_lite.tokenizer.folder import read_saved
from megatron_lite.tokenizer.huggingface import HuggingFaceTokenizer
from megatron_lite.tokenizer.merges import require_whole_merges
from megatron_lite.tokenizer.null import NullTokenizer
from megatron_lite.tokenizer.sentencepiece import SentencePieceTokenizer

__all__ = ["Tokenizer", "build_tokenizer", "restore_tokenizer"]

_KINDS: dict[str, type[Tokenizer]] = {
    "GPT2BPETokenizer": GPT2BPETokenizer,
    "HuggingFaceTokenizer": HuggingFaceTokenizer,
    "SentencePieceTokenizer": SentencePieceTokenizer,
    "GPTSentencePieceTokenizer": SentencePieceTokenizer,
    "Llama2Tokenizer": SentencePieceTokenizer,
    "TikTokenizer": TikTokenizer,
    "NullTokenizer": NullTokenizer,
    "CharacterTokenizer": CharacterTokenizer,  # not a --tokenizer-type: --data-dir brings it
}


def build_tokenizer(config: TokenizerConfig) -> Tokenizer:
    """The tokenizer that the flags name."""
    tokenizer = _read_tokenizer(config)
    if isinstance(tokenizer, GPT2BPETokenizer):
        name = f"--merge-file {config.merge_file}" if config.merge_file else "GPT-2's merges.txt"
        require_whole_merges(tokenizer.files, name)
    return tokenizer


def _read_tokenizer(config: TokenizerConfig) -> Tokenizer:
    kind = _KINDS[config.tokenizer_type]
    idle = [
        item
        for item in flags_of(config)
        if item.name not in kind.flags() and getattr(config, item.name) != item.default
    ]
    if idle:
        names = " ".join(names_of(item)[0] for item in idle)
        log.warning("these flags have no effect with %s: %s", config.tokenizer_type, names)
        defaults: dict[str, Any] = {item.name: item.default for item in idle}
        config = replace(config, **defaults)
    tokenizer = kind(config, kind.read_files(config))
    tokenizer.use_template(config.chat_template)
    return tokenizer


def restore_tokenizer(settings: dict[str, Any], folder: str | Path) -> Tokenizer:
    """The inverse of `Tokenizer.export`, whose files lie in `folder`."""
    paths = {
        name: str(Path(folder, str(settings[name]))) for name in PATH_FIELDS if name in settings
    }
    config = config_from(settings | paths)
    if config.tokenizer_type == "HuggingFaceTokenizer":  # transformers is not asked again
        return HuggingFaceTokenizer(config, read_saved(Path(folder)))
    return _read_tokenizer(config)  # a model keeps the merges that it was trained with


def config_from(settings: dict[str, Any]) -> TokenizerConfig:
    known = {item.name for item in flags_of(TokenizerConfig)}
    if settings.keys() - known or str(settings.get("tokenizer_type")) not in _KINDS:
        raise UserError(f"the saved tokenizer {settings} is not known here; upgrade megatron_lite")
    values: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in settings.items()
    }
    return TokenizerConfig(**values)
