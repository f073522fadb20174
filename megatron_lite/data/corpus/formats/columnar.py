"""Reading Parquet and Arrow files with pyarrow, only in the columns that are needed."""

import mmap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from types import ModuleType
from typing import Any, BinaryIO

from megatron_lite.data.corpus.flags import CorpusConfig
from megatron_lite.data.corpus.formats.columns import columns_to_read
from megatron_lite.data.corpus.formats.header import column_names
from megatron_lite.data.corpus.records import Records, too_long_error
from megatron_lite.messages import UserError, first_line
from megatron_lite.tokenizer.extras import import_extra

_END_OF_ARROW_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_BATCH_ROWS = 256
_MOST_BYTES_A_CHARACTER = 4


def read_columnar(file: BinaryIO, name: str, corpus: CorpusConfig) -> Records:
    """Yield each row of a seekable Parquet or Arrow file as a dict by column, with its number."""
    arrow = import_extra("pyarrow", f"{name} is not text, and reading it as Parquet or Arrow")
    limit = corpus.max_record_characters
    most_bytes = _MOST_BYTES_A_CHARACTER * limit
    first_row = 1
    try:
        for batch in _batches(arrow, file, name, corpus):
            if batch.nbytes > most_bytes:
                for index in range(batch.num_rows):
                    if batch.slice(index, 1).nbytes > most_bytes:
                        raise too_long_error(name, first_row + index, limit, "row")
            rows = batch.rename_columns(column_names(batch.schema.names, corpus.json_keys))
            yield from enumerate(rows.to_pylist(), first_row)
            first_row += batch.num_rows
    except (arrow.ArrowException, OSError, ValueError) as error:
        cause = first_line(error).partition(". ")[0]  # the rest advises a programmer
        raise UserError(
            f"{name} is truncated or damaged, or is not UTF-8 text, Parquet or Arrow "
            f"({cause}); fetch it again, or unpack it if it is an archive"
        ) from None


def _batches(arrow: ModuleType, file: BinaryIO, name: str, corpus: CorpusConfig) -> Iterator[Any]:
    """The file's rows in small batches, from whichever of pyarrow's readers accepts it."""
    with suppress(arrow.ArrowInvalid):
        parquet = import_extra("pyarrow.parquet", name)
        table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        columns = _stored_columns(name, corpus, table.schema_arrow.names)
        return table.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False)
    return _arrow_batches(arrow, file, name, corpus)


def _arrow_batches(
    arrow: ModuleType, file: BinaryIO, name: str, corpus: CorpusConfig
) -> Iterator[Any]:
    """Read either of Arrow's formats from a memory map, as one batch may be the whole file."""
    mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    content = arrow.BufferReader(mapped)
    if mapped[-len(_END_OF_ARROW_STREAM) :] == _END_OF_ARROW_STREAM:
        reader = arrow.ipc.open_stream(content)
        batches = reader
    else:  # this also refuses a stream that is cut between batches, as `open_stream` would not
        reader = arrow.ipc.open_file(content)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    columns = _stored_columns(name, corpus, reader.schema.names)
    for batch in batches:
        file.seek(content.tell())  # for the progress bar
        for start in range(0, batch.num_rows, _BATCH_ROWS):
            yield batch.select(columns).slice(start, _BATCH_ROWS)
            mapped.madvise(mmap.MADV_DONTNEED)  # or the pages that were read would stay in memory


def _stored_columns(name: str, corpus: CorpusConfig, stored: Sequence[str]) -> list[str]:
    """The columns to read, as the file spells them."""
    columns = column_names(stored, corpus.json_keys)
    return [stored[columns.index(column)] for column in columns_to_read(name, corpus, columns)]
