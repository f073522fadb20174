"""Building the tokenizer that the flags name, or restoring the one that a checkpoint holds."""

from dataclasses import replace
from typing import Any

from megatron_lite.arguments.flag import flags_of, names_of
from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.messages import UserError, log
from megatron_lite.storage import AnyPath, as_path
from megatron_lite.storage.mirror import local_copy
from megatron_lite.tokenizer.base import PATH_FIELDS, Tokenizer
from megatron_lite.tokenizer.bpe import GPT2BPETokenizer, TikTokenizer
from megatron_lite.tokenizer.characters import CharacterTokenizer
from megatron_lite.tokenizer.folder import read_saved
from megatron_lite.tokenizer.huggingface import HuggingFaceTokenizer
from megatron_lite.tokenizer.merges import require_complete_merges
from megatron_lite.tokenizer.migrations import migrate_hugging_face_files
from megatron_lite.tokenizer.null import NullTokenizer
from megatron_lite.tokenizer.sentencepiece import SentencePieceTokenizer

_CLASS_OF_TYPE: dict[str, type[Tokenizer]] = {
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
    """Read and check the tokenizer that the flags name."""
    tokenizer = _read_tokenizer(config)
    if isinstance(tokenizer, GPT2BPETokenizer):
        name = f"--merge-file {config.merge_file}" if config.merge_file else "GPT-2's merges.txt"
        require_complete_merges(tokenizer.files, name)
    return tokenizer


def restore_tokenizer(settings: dict[str, Any], folder: str | AnyPath) -> Tokenizer:
    """Rebuild a tokenizer from what `Tokenizer.export` gave: settings, and files in `folder`."""
    folder = local_copy(as_path(folder), lambda name: not name.endswith(".safetensors"))
    paths = {}
    for name in PATH_FIELDS:
        if name in settings:
            paths[name] = str(folder / str(settings[name]))
    config = config_from(settings | paths)
    if config.tokenizer_type == "HuggingFaceTokenizer":
        # The files hold what transformers made of the user's folder, so it is not asked again.
        files = migrate_hugging_face_files(read_saved(folder), folder)
        return HuggingFaceTokenizer(config, files)
    # The merges are not checked: a model keeps those that it was trained with.
    return _read_tokenizer(config)


def config_from(settings: dict[str, Any]) -> TokenizerConfig:
    """The tokenizer flags that stored `Tokenizer.settings` stand for. Unknown ones are refused."""
    known = {flag.name for flag in flags_of(TokenizerConfig)}
    is_known_type = str(settings.get("tokenizer_type")) in _CLASS_OF_TYPE
    if not is_known_type or not settings.keys() <= known:
        raise UserError(f"the saved tokenizer {settings} is not known here; upgrade megatron_lite")
    values: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in settings.items()
    }
    return TokenizerConfig(**values)


def _read_tokenizer(config: TokenizerConfig) -> Tokenizer:
    tokenizer_class = _CLASS_OF_TYPE[config.tokenizer_type]
    config = _without_idle_flags(config, tokenizer_class.flags())
    tokenizer = tokenizer_class(config, tokenizer_class.read_files(config))
    tokenizer.use_template(config.chat_template)
    return tokenizer


def _without_idle_flags(config: TokenizerConfig, effective: tuple[str, ...]) -> TokenizerConfig:
    """Reset the flags that this type of tokenizer does not read, and warn of any that were set."""
    idle = [
        flag
        for flag in flags_of(config)
        if flag.name not in effective and getattr(config, flag.name) != flag.default
    ]
    if not idle:
        return config
    names = " ".join(names_of(flag)[0] for flag in idle)
    log.warning("these flags have no effect with %s: %s", config.tokenizer_type, names)
    defaults: dict[str, Any] = {flag.name: flag.default for flag in idle}
    return replace(config, **defaults)
