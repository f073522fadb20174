"""Reading Parquet and Arrow files with pyarrow, only in the columns that are needed."""

import os
import re
from collections.abc import Iterator
from types import ModuleType
from typing import Any, BinaryIO

from megatron_lite.data.corpus.flags import CorpusConfig
from megatron_lite.data.corpus.formats.columns import columns_to_read
from megatron_lite.messages import UserError, first_line
from megatron_lite.tokenizer.extras import import_extra

# Each row as a dict by column, with the fraction of the file that has been read.
_Rows = Iterator[tuple[dict[str, Any], float]]

# The magic numbers of Parquet, of Arrow's file format and of Arrow's streaming format.
_MAGIC_NUMBERS = re.compile(rb"PAR1[\0-\x1f]|ARROW1|\xff\xff\xff\xff")
_END_OF_ARROW_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_PARQUET_BATCH_ROWS = 256


def is_columnar(head: bytes) -> bool:
    """Whether a file that starts with these bytes is Parquet or Arrow."""
    return bool(_MAGIC_NUMBERS.match(head))


def read_columnar(file: BinaryIO, name: str, corpus: CorpusConfig) -> _Rows:
    """Yield each row of a seekable Parquet or Arrow file, with the fraction of the file read."""
    arrow = import_extra("pyarrow", name)
    parquet = import_extra("pyarrow.parquet", name)
    file.seek(0)
    magic = file.read(4)
    file.seek(0)
    try:
        if magic == b"PAR1":
            yield from _read_parquet(parquet, file, name, corpus)
        else:
            yield from _read_arrow(arrow, file, name, corpus, is_stream=magic != b"ARRO")
    except (arrow.ArrowException, OSError, UnicodeError) as error:
        raise UserError(
            f"{name} is truncated or damaged ({first_line(error)}); fetch it again"
        ) from None


def _read_parquet(parquet: ModuleType, file: BinaryIO, name: str, corpus: CorpusConfig) -> _Rows:
    table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    columns = columns_to_read(name, corpus, table.schema_arrow.names)
    total_rows = table.metadata.num_rows
    rows_read = 0
    for batch in table.iter_batches(_PARQUET_BATCH_ROWS, columns=columns, use_threads=False):
        for row in batch.to_pylist():
            rows_read += 1
            yield row, rows_read / total_rows


def _read_arrow(
    arrow: ModuleType, file: BinaryIO, name: str, corpus: CorpusConfig, is_stream: bool
) -> _Rows:
    """Read Arrow's IPC file format, or with `is_stream` its streaming format."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(0, size - len(_END_OF_ARROW_STREAM)))
    has_end_mark = file.read() == _END_OF_ARROW_STREAM
    file.seek(0)

    if is_stream:
        reader = arrow.ipc.open_stream(file)
        batches = reader
    else:
        reader = arrow.ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    columns = columns_to_read(name, corpus, reader.schema.names)
    for batch in batches:
        for row in batch.select(columns).to_pylist():
            yield row, file.tell() / size

    # pyarrow does not complain about a stream that is cut off between two batches.
    if is_stream and not has_end_mark:
        raise OSError("its stream has no end mark")
