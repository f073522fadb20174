"""`GPTDataset`: the samples of `pretrain_gpt.py`, as a torch dataset."""

import os
from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_lite.arguments.flags.data import DEFAULT_SPLIT, SPLITS, DataConfig
from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.arguments.parser import section_from_keywords
from megatron_lite.data.datasets import open_datasets
from megatron_lite.messages import UserError, require, require_counts
from megatron_lite.tokenizer import Tokenizer, build_tokenizer


class GPTDataset(torch.utils.data.Dataset[Tensor]):
    """Samples of `seq_length + 1` ids, in the order that `pretrain_gpt.py` would read them.

    `data_path` is a dataset's prefix, or a blend as the list that --data-path takes. `part` is
    "train", "valid" or "test".
    """

    def __init__(
        self,
        data_path: str | os.PathLike[str] | Sequence[str | os.PathLike[str] | float],
        *,
        samples: int,
        seq_length: int,
        vocab_size: int,
        split: str = DEFAULT_SPLIT,
        part: str = "train",
        seed: int = 1234,
        token_bits: int | None = None,
    ) -> None:
        require(part in SPLITS, "part", part, f"one of {', '.join(SPLITS)}")
        require_counts(samples=samples, seq_length=seq_length, vocab_size=vocab_size)
        require(vocab_size > 1, "vocab_size", vocab_size, "at least 2")
        is_seed = hasattr(seed, "__index__") and 0 <= seed < 2**32
        require(is_seed, "seed", seed, "from 0 to 2**32 - 1")
        require(bool(data_path), "data_path", data_path, "a dataset's prefix, or a blend")
        config = section_from_keywords(
            DataConfig, data_path=data_path, split=split, token_bits=token_bits
        )

        datasets = open_datasets(
            config,
            _any_tokenizer(vocab_size),
            seq_length=seq_length,
            seed=seed,
            samples={part: samples},
        )
        if part not in datasets.splits:
            raise UserError(f"split {split} leaves nothing for {part}; give it a larger share")
        self._samples = datasets.splits[part]

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Tensor:
        number = range(len(self))[index]  # as a list does: from the end, or an IndexError
        (ids,) = self._samples.read([number])
        return torch.from_numpy(ids)


def _any_tokenizer(vocab_size: int) -> Tokenizer:
    """Make a stand-in that has `vocab_size` ids, and accepts the datasets of any tokenizer."""
    # NullTokenizer adds one id, for the end of a document.
    config = TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=vocab_size - 1)
    tokenizer = build_tokenizer(config)
    tokenizer.fingerprint = ""
    return tokenizer
