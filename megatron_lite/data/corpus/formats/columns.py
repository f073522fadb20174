"""Which columns of a table are read, and the check that a file has them."""

from collections.abc import Sequence

from megatron_lite.data.corpus.flags import CorpusConfig
from megatron_lite.data.corpus.records import describe_keys
from megatron_lite.messages import UserError


def columns_to_read(name: str, corpus: CorpusConfig, columns: Sequence[str]) -> list[str]:
    """The columns that hold `--json-keys`, or all for conversations, which any may belong to."""
    wanted = []
    for key in corpus.json_keys:
        if key in columns:
            wanted.append(key)
        else:
            wanted.append(key.partition(".")[0])  # meta.text leads into the column meta
    if corpus.sft:
        wanted += filter(None, columns)  # a spreadsheet's unused columns have no names
    _require_columns(name, wanted, columns)
    return list(dict.fromkeys(wanted))


def _require_columns(name: str, wanted: Sequence[str], columns: Sequence[str]) -> None:
    """Refuse the table `name` unless each wanted column is among its `columns` exactly once."""
    for column in wanted:
        count = columns.count(column)
        if count == 0:
            raise UserError(f"{name} has no column {column!r} ({describe_keys(columns)})")
        if count > 1:
            raise UserError(f"{name} has {count} columns {column!r}; rename one")
