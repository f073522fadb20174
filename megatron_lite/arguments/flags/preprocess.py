"""Temporary re-exports, until their importers name the new modules."""

from megatron_lite.arguments.flags.overwrite import OVERWRITE
from megatron_lite.data.corpus.flags import CorpusConfig

__all__ = ["OVERWRITE", "CorpusConfig"]
