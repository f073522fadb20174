"""One interface to the three sources of weights: our checkpoints, Megatron-LM's, and Hugging Face.

Training and inference both use it. The flags are read through these classes before torch is loaded,
so each `open_weights` imports what needs torch by itself.
"""

from megatron_lite.training.start.readers.base import (
    BOS_FLAGS,
    TOKENIZER_SELECTORS,
    AskedModel,
    Reader,
    require_same_architecture,
)
from megatron_lite.training.start.readers.hub import HubReader
from megatron_lite.training.start.readers.megatron import MegatronReader
from megatron_lite.training.start.readers.native import NativeReader, RunningReader
from megatron_lite.training.start.readers.opening import open_named, open_reader

__all__ = [
    "BOS_FLAGS",
    "TOKENIZER_SELECTORS",
    "AskedModel",
    "HubReader",
    "MegatronReader",
    "NativeReader",
    "Reader",
    "RunningReader",
    "open_named",
    "open_reader",
    "require_same_architecture",
]
