"""Checking, counting and printing token ids, for every kind of data that the tool inspects."""

import numpy as np
from tqdm import tqdm

from megatron_lite.data.flat import ShardStream
from megatron_lite.data.indexed import IndexedDataset
from megatron_lite.data.sources import check_tokens
from megatron_lite.tokenizer import Tokenizer

_DISK_CHUNK_TOKENS = 2**17  # few enough to stay in the CPU's cache
_STORE_CHUNK_TOKENS = 2**24  # many enough for several requests at once
_ANY_VOCAB_SIZE = 2**31  # the bound on an id when the tokenizer is unknown


def format_tokens(ids: np.ndarray, name: str, tokenizer: Tokenizer | None) -> str:
    """Format ids of the dataset `name` as quoted text, or with no tokenizer as a list."""
    check_tokens(ids, name, tokenizer.vocab_size if tokenizer else _ANY_VOCAB_SIZE)
    id_list = ids.astype(np.int64).tolist()
    if tokenizer is None:
        return repr(id_list)
    return repr(tokenizer.decode(id_list))


def check_all_tokens(data: IndexedDataset | ShardStream, name: str, vocab_size: int | None) -> int:
    """Read every token of a dataset, refuse one outside the vocabulary, and return the largest."""
    largest = 0
    chunk = _STORE_CHUNK_TOKENS if data.is_streamed else _DISK_CHUNK_TOKENS
    with tqdm(total=data.tokens, unit=" tokens", unit_scale=True, delay=2, leave=False) as bar:
        for start in range(0, data.tokens, chunk):
            ids = data.span(start, min(chunk, data.tokens - start))
            largest = max(largest, check_tokens(ids, name, vocab_size or _ANY_VOCAB_SIZE))
            bar.update(len(ids))
    return largest


def count_samples(tokens: int, seq_length: int) -> int:
    """The number of training samples in a stream of tokens, whose last token is only a label."""
    return max(tokens - 1, 0) // seq_length
