"""Finding the header of a table that a person made, below any title, by the keys that it names."""

import re
from collections.abc import Sequence

from megatron_lite.messages import UserError, log

TOP_ROWS = 20  # the header is sought among these
_COMMENT_OR_SENTENCE = re.compile(r"#.* |##|sep=|(\S+ ){3}")


def column_names(cells: Sequence[str], keys: Sequence[str]) -> list[str]:
    """A header's cells as names. One that differs from a key only in case is spelled as the key."""
    names = [cell.removeprefix("\ufeff").strip() for cell in cells]  # `cat` leaves marks
    spellings = {key.casefold(): key for key in keys if key not in names}
    return [spellings.get(name.casefold(), name) for name in names]


def names_a_key(cells: Sequence[str], keys: Sequence[str]) -> bool:
    """Whether a row has a cell that is one of the keys."""
    return not set(keys).isdisjoint(column_names(cells, keys))


def width_of(cells: Sequence[str]) -> int:
    """The number of cells in a row, less the empty ones that a spreadsheet leaves at its end."""
    return max((number for number, cell in enumerate(cells, 1) if cell.strip()), default=0)


def find_header(name: str, rows: Sequence[Sequence[str]], keys: Sequence[str]) -> int:
    """The index of the header among a table's top rows.

    It is the first row that names a key. If none does, the likeliest row serves for the message.
    """
    filled = [index for index, row in enumerate(rows) if width_of(row)]
    if not filled:
        raise UserError(f"{name} has no header in its first {TOP_ROWS} rows; move the table up")
    named = [index for index in filled if names_a_key(rows[index], keys)]
    if not named:
        return next((index for index in filled if width_of(rows[index]) > 1), filled[0])
    header = named[0]
    if named[:2] == filled[:2] and width_of(rows[header]) == 1:  # a title may be a key, too
        header = max(named[:2], key=lambda index: width_of(rows[index]))

    above = filled[: filled.index(header)]
    for index in above:
        if not _is_title(rows[index], rows[header], keys, is_alone=len(above) == 1):
            raise UserError(
                f"{name} has no column {keys[0]!r} in row {index + 1}, which may be its header "
                f"({', '.join(rows[index]):.200}); choose one with --json-keys, or if row "
                f"{header + 1} is the header, remove the rows above it"
            )
    if above:
        log.warning("a table has a title or comments above its header, which are left out")
    return header


def _is_title(
    row: Sequence[str], header: Sequence[str], keys: Sequence[str], is_alone: bool
) -> bool:
    """Whether a row is a title, and not the true header of a table with a key among its values."""
    if width_of(row) < width_of(header):
        return True
    if width_of(row) == 1 and is_alone:
        return not row[0].startswith("```")  # Markdown's closing fence would be read as a row
    names_several_keys = len(set(keys) & set(column_names(header, keys))) > 1
    return names_several_keys or bool(_COMMENT_OR_SENTENCE.match(row[0].strip()))
