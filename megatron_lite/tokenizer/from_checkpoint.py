"""The tokenizer that a checkpoint carries."""

from megatron_lite.checkpoint.reading import Checkpoint
from megatron_lite.tokenizer import Tokenizer, restore_tokenizer


def tokenizer_of(checkpoint: Checkpoint) -> Tokenizer:
    """Rebuild a checkpoint's tokenizer from its files, once their checksums are verified."""
    checkpoint.verify_tokenizer_files()
    return restore_tokenizer(checkpoint.manifest.tokenizer, checkpoint.folder)
