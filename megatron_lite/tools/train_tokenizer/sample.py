"""Drawing a uniform sample of a corpus's text, in one pass and in bounded memory."""

import heapq
import random
from collections.abc import Iterable, Iterator, Sequence

from megatron_lite.data.corpus.batches import read_batches
from megatron_lite.data.corpus.flags import CorpusConfig
from megatron_lite.data.corpus.reporting import checked_segments
from megatron_lite.data.corpus.segment import Batch, Fault
from megatron_lite.data.corpus.sources import CorpusSource
from megatron_lite.tokenizer.base import UnencodableText, replace_lone_surrogates
from megatron_lite.tokenizer.conversation import texts_of

_PIECE_CHARACTERS = 2**12  # it also bounds a word, whose BPE merges take quadratic time
_PIECE_OVERHEAD_BYTES = 128  # what Python's objects add to a piece in memory


def corpus_texts(sources: Sequence[CorpusSource], corpus: CorpusConfig) -> Iterator[str]:
    """Yield every text of a corpus. A conversation gives the content of each of its messages."""
    batches = read_batches(sources, corpus)
    if corpus.sft:
        batches = map(_conversations_to_texts, batches)
    for segment in checked_segments(batches, sources, corpus):
        for _, texts in segment.rows:
            yield from texts


def _conversations_to_texts(batch: Batch) -> Batch:
    """Replace each conversation of a batch, in place, by the contents of its messages."""
    for segment in batch:
        rows = []
        for place, values in segment.rows:
            try:
                chosen, _ = values
                rows.append((place, texts_of(chosen)))
            except UnencodableText as error:
                segment.faults.append(Fault(place, str(error)))
        segment.rows = rows
    return batch


def sample_pieces(texts: Iterable[str], max_bytes: int) -> list[bytes]:
    """Cut texts into pieces, and return a uniform sample that fits in `max_bytes`, shuffled.

    This is reservoir sampling: each piece draws a random key, and those with the largest are kept.
    The seed is fixed, so the same text always gives the same sample.
    """
    generator = random.Random(0)
    reservoir: list[tuple[float, bytes]] = []  # a min-heap by key
    reservoir_bytes = 0
    for text in texts:
        for start in range(0, len(text), _PIECE_CHARACTERS):
            piece = replace_lone_surrogates(text[start : start + _PIECE_CHARACTERS]).encode()
            heapq.heappush(reservoir, (generator.random(), piece))
            reservoir_bytes += len(piece) + _PIECE_OVERHEAD_BYTES
            while reservoir_bytes > max_bytes:
                _, dropped = heapq.heappop(reservoir)
                reservoir_bytes -= len(dropped) + _PIECE_OVERHEAD_BYTES
    return [piece for _, piece in sorted(reservoir)]
