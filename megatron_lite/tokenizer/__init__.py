"""Tokenizers, for preprocessing and training alike: built from flags or from a checkpoint."""

from megatron_lite.tokenizer.base import Tokenizer
from megatron_lite.tokenizer.build import build_tokenizer, config_from, restore_tokenizer

__all__ = ["Tokenizer", "build_tokenizer", "config_from", "restore_tokenizer"]
