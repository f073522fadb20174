"""Appending tokenized documents to staged datasets, with a journal from which a job can resume.

The journal has a line for each source whose tokens are safely on the disk. A job that starts again
keeps the lines that match its settings and its first sources, and cuts off what came after them.
"""

import json
import os
import re
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from megatron_lite.data.corpus.segment import Segment
from megatron_lite.data.indexed import write_index
from megatron_lite.files import flush
from megatron_lite.messages import UserError
from megatron_lite.tokenizer.record import TokenizerRecord, write_record
from megatron_lite.tools.dataset_output import JOURNAL, DatasetOutput

STAGED_FILES = re.compile(rf"{JOURNAL}|\d+\.(bin|len|idx|tokenizer)")
_JOURNAL_VERSION = 1  # a job starts afresh over a journal of any other version
_LENGTH_DTYPE = np.dtype("<u4")


@dataclass
class Totals:
    """How many documents and tokens a dataset has so far, and how many records were skipped."""

    documents: int = 0
    tokens: int = 0
    empty_documents: int = 0
    bad_records: int = 0


@dataclass(frozen=True)
class _StagedDataset:
    """The two growing files of an unfinished dataset: its tokens, and its documents' lengths."""

    prefix: Path
    output: DatasetOutput
    dtype: np.dtype
    tokens_file: BinaryIO
    lengths_file: BinaryIO

    def holds(self, totals: Totals) -> bool:
        """Whether the files are long enough to have all that `totals` counts."""
        has_tokens = self.tokens_file.tell() >= totals.tokens * self.dtype.itemsize
        has_lengths = self.lengths_file.tell() >= totals.documents * _LENGTH_DTYPE.itemsize
        return has_tokens and has_lengths

    def truncate(self, totals: Totals) -> None:
        self.tokens_file.truncate(totals.tokens * self.dtype.itemsize)
        self.lengths_file.truncate(totals.documents * _LENGTH_DTYPE.itemsize)

    def write_index(self) -> None:
        lengths = np.fromfile(f"{self.prefix}.len", _LENGTH_DTYPE)
        with open(f"{self.prefix}.idx", "wb") as index:
            write_index(index, lengths, self.dtype)


class DatasetWriter(ExitStack):
    """Writes a job's datasets in its staging folder, and journals each finished source.

    Use it as a context manager. `totals` has an entry for each of the outputs.
    """

    def __init__(
        self, folder: Path, outputs: Sequence[DatasetOutput], dtype: np.dtype, settings_digest: str
    ) -> None:
        super().__init__()
        self.totals = [Totals() for _ in outputs]
        self._journal = folder / JOURNAL
        self._settings_digest = settings_digest
        self._unwritten_lines: list[str] = []
        self._datasets: list[_StagedDataset] = []
        for number, output in enumerate(outputs):
            prefix = folder / str(number)
            tokens_file = self.enter_context(Path(f"{prefix}.bin").open("ab"))  # noqa: SIM115
            lengths_file = self.enter_context(Path(f"{prefix}.len").open("ab"))  # noqa: SIM115
            self._datasets.append(_StagedDataset(prefix, output, dtype, tokens_file, lengths_file))
        self.callback(self.write_journal)  # also after a fault, to keep what came before it

    def resume(self, identities: Sequence[str | None], skip_bad_lines: bool) -> int:
        """Keep what an earlier start wrote for the first sources, and return how many those are.

        `identities` has the identity of each of the job's sources, in order.
        """
        finished_sources = 0
        journal_bytes = 0
        # A missing journal or a damaged line only ends what can be kept.
        with suppress(OSError, ValueError, TypeError, KeyError), open(self._journal, "rb") as file:
            for line, identity in zip(file, identities, strict=False):
                totals = self._reusable_totals(line, identity, skip_bad_lines)
                if totals is None:
                    break
                self.totals = totals
                finished_sources += 1
                journal_bytes += len(line)

        if finished_sources:
            os.truncate(self._journal, journal_bytes)
        else:
            self._journal.unlink(missing_ok=True)
        for dataset, dataset_totals in zip(self._datasets, self.totals, strict=True):
            dataset.truncate(dataset_totals)
        return finished_sources

    def _reusable_totals(
        self, line: bytes, identity: str | None, skip_bad_lines: bool
    ) -> list[Totals] | None:
        """The totals in a journal line, or None if this job cannot keep the work it records."""
        if not line.endswith(b"\n") or identity is None:  # a line cut short, or a pipe
            return None
        entry = json.loads(line)
        if entry["version"] != _JOURNAL_VERSION:
            return None
        if entry["settings"] != self._settings_digest or entry["source"] != identity:
            return None
        totals = [Totals(**counts) for counts in entry["totals"]]
        for dataset, dataset_totals in zip(self._datasets, totals, strict=True):
            if dataset_totals.bad_records and not skip_bad_lines:
                return None
            if not dataset.holds(dataset_totals):
                return None
        return totals

    def append(self, segment: Segment) -> None:
        """Append a tokenized segment's documents to each dataset, leaving out the empty ones."""
        for number, (ids, lengths) in enumerate(zip(segment.tokens, segment.lengths, strict=True)):
            nonempty_lengths = lengths[lengths > 0].astype(_LENGTH_DTYPE)
            dataset = self._datasets[number]
            dataset.tokens_file.write(ids.data)
            dataset.lengths_file.write(nonempty_lengths.data)

            totals = self.totals[number]
            totals.documents += len(nonempty_lengths)
            totals.tokens += len(ids)
            totals.empty_documents += len(lengths) - len(nonempty_lengths)
        for totals in self.totals:
            totals.bad_records += len(segment.faults)

    def finish_source(self, identity: str | None) -> None:
        """Note that a source has been appended in full, for the next `write_journal` to record."""
        entry = {
            "version": _JOURNAL_VERSION,
            "settings": self._settings_digest,
            "source": identity,
            "totals": [vars(totals) for totals in self.totals],
        }
        self._unwritten_lines.append(json.dumps(entry) + "\n")

    def write_journal(self) -> None:
        """Sync the datasets to the disk, and only then add the finished sources to the journal."""
        lines = self._unwritten_lines
        if not lines:
            return
        self._unwritten_lines = []  # first, so that a failed write is not tried again on exit
        for dataset in self._datasets:
            flush(dataset.tokens_file)
            flush(dataset.lengths_file)
        with open(self._journal, "a") as journal:
            journal.writelines(lines)

    def publish(self, record: TokenizerRecord, corpus_name: str) -> None:
        """Write each dataset's index and tokenizer record, and give the files their final names.

        Call it after the `with` block, whose exit puts the last tokens on the disk.
        """
        for dataset, totals in zip(self._datasets, self.totals, strict=True):
            if not totals.documents:
                self._journal.unlink(missing_ok=True)  # there is nothing to resume
                raise UserError(
                    f"no document for {dataset.output.prefix} in {corpus_name}: "
                    f"{totals.empty_documents:,} were empty and {totals.bad_records:,} bad; "
                    "check the input and --json-keys"
                )
            dataset.write_index()
            write_record(dataset.prefix, record)
        for dataset in self._datasets:
            dataset.output.publish(dataset.prefix)
