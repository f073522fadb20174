"""Reading the texts of a corpus in batches of about equal size."""

from collections.abc import Iterator, Sequence

from megatron_lite.data.corpus.flags import CorpusConfig
from megatron_lite.data.corpus.records import BadRecord, select_texts, too_long_error
from megatron_lite.data.corpus.segment import Batch, Fault, Segment
from megatron_lite.data.corpus.sources import CorpusSource
from megatron_lite.messages import UserError, explain
from megatron_lite.tokenizer.conversation.values import without_nulls

BATCH_CHARACTERS = 2**19
# What a record or a file counts for besides its text, so that a batch of empty ones is bounded too.
_OVERHEAD_CHARACTERS = 64


def read_batches(sources: Sequence[CorpusSource], corpus: CorpusConfig) -> Iterator[Batch]:
    """Yield the corpus's texts, in order, in batches of about `BATCH_CHARACTERS`.

    A large source spans many batches, and small sources share one. An error in reading is not
    raised: it ends the last batch, as the `read_error` of its last segment.
    """
    limit = corpus.max_record_characters
    batch: Batch = []
    batch_characters = 0
    for index, source in enumerate(sources):
        segment = Segment(index)
        batch.append(segment)
        batch_characters += _OVERHEAD_CHARACTERS
        try:
            for place, record in source.records():
                if batch_characters >= BATCH_CHARACTERS:
                    segment.position = source.position
                    yield batch
                    segment = Segment(index)
                    batch = [segment]
                    batch_characters = 0

                batch_characters += _OVERHEAD_CHARACTERS
                texts = select_texts(record, corpus.json_keys, corpus.sft)
                if isinstance(texts, BadRecord):
                    segment.faults.append(Fault(place, texts.reason))
                    continue
                if corpus.sft and source.unit == "row":
                    # A typed column gives each object in it the keys of all the others, as nulls.
                    texts = without_nulls(texts)
                lengths = [len(str(text)) for text in texts]
                if max(lengths) > limit:
                    raise too_long_error(source.name, place, limit, source.unit)
                segment.rows.append((place, texts))
                batch_characters += sum(lengths)
        except (UserError, OSError) as error:
            segment.read_error = UserError(explain(error) or f"{source.name}: {error}")
            break
        segment.position = source.size or 0  # a pipe has no size
        segment.ends_source = True
    yield batch
