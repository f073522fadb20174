"""The piece, which is the unit in which samples are read from a source."""

from typing import NamedTuple


class Piece(NamedTuple):
    """Consecutive tokens of one sequence. A sample is one or more pieces, joined."""

    sequence: int  # by its number in the source
    start: int  # the first token, counted within the sequence
    length: int
