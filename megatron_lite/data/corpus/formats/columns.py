"""The check, shared by the tabular formats, that a file has the columns that are to be read."""

from collections.abc import Sequence

from megatron_lite.data.corpus.records import describe_keys
from megatron_lite.messages import UserError


def require_columns(name: str, wanted: Sequence[str], columns: Sequence[str]) -> None:
    """Refuse the table `name` unless each wanted column is among its `columns` exactly once."""
    for column in wanted:
        count = columns.count(column)
        if count == 0:
            raise UserError(f"{name} has no column {column!r} ({describe_keys(columns)})")
        if count > 1:
            raise UserError(f"{name} has {count} columns {column!r}; rename one")
