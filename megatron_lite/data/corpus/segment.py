"""The unit in which a corpus passes from its reader, through the tokenizer, to its consumer."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from megatron_lite.messages import UserError

# A good record's place, and what `select_texts` took from it. It is a plain tuple because one is
# made and pickled for every record.
Row = tuple[int, list[Any]]


class Fault(NamedTuple):
    """Why a record cannot be used, and the line or row where it is."""

    place: int
    reason: str


@dataclass
class Segment:
    """Consecutive records of one corpus file: first as text, and after tokenizing as token ids.

    Errors travel with the segment instead of being raised, so that the first one in the corpus is
    the one reported, however many processes work on it.
    """

    # Set by the reader.
    source: int  # an index into the list of sources
    position: int = 0  # how much of the source has been read, in the unit of its size
    ends_source: bool = False
    rows: list[Row] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)  # which --skip-bad-lines may pass over
    read_error: UserError | None = None  # why the source could not be read beyond this segment

    # Set by the tokenizing worker. The lists have an entry for each output dataset.
    tokens: list[np.ndarray] = field(default_factory=list)
    lengths: list[np.ndarray] = field(default_factory=list)  # of documents; 0 for an empty one
    text_bytes: list[int] = field(default_factory=list)
    answer_tokens: int = 0  # the tokens of conversations that count towards the loss
    spelled_special_tokens: int = 0
    left_out: Counter[str] = field(default_factory=Counter)  # conversations, by what they lack
    fatal_fault: Fault | None = None  # which stops the job even with --skip-bad-lines
    notice: str = ""  # for the main process to log, as workers are silent


# One task for a worker. It has several segments when small files share it.
Batch = list[Segment]
