"""Appending tokens so that a stopped job can go on.

The journal gets a line for each finished source, once its tokens are on the disk. A job that starts
again keeps the lines that match its settings and first sources, and cuts off what came after.
"""

import json
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np

from megatron_lite.data.indexed import write_index
from megatron_lite.files import flush
from megatron_lite.preprocess.output import JOURNAL, publish_datasets
from megatron_lite.preprocess.runs import Run
from megatron_lite.tokenizer.record import TokenizerRecord, write_record

DOCUMENTS, TOKENS, EMPTY, BAD = range(4)
_LENGTH = np.dtype("<u4")


class Writer(ExitStack):
    """`totals` has a row for each key, and the columns DOCUMENTS, TOKENS, EMPTY and BAD."""

    def __init__(self, folder: Path, keys: int, dtype: np.dtype, settings: str) -> None:
        super().__init__()
        self._journal, self._dtype, self._settings = folder / JOURNAL, dtype, settings
        self._staged = [folder / str(key) for key in range(keys)]
        self._tokens = [self.enter_context(open(f"{path}.bin", "ab")) for path in self._staged]  # noqa: SIM115
        self._lengths = [self.enter_context(open(f"{path}.len", "ab")) for path in self._staged]  # noqa: SIM115
        self._unrecorded: list[str] = []
        self.totals = np.zeros((keys, 4), np.int64)

    def resume(self, identities: Sequence[str | None], may_skip: bool) -> int:
        """How many of the sources are done already."""
        files = self._tokens + self._lengths
        done = end = 0
        with suppress(OSError, ValueError, TypeError), open(self._journal, "rb") as journal:
            for line, identity in zip(journal, identities, strict=False):
                settings, source, listed = json.loads(line)
                totals = np.array(listed, np.int64).reshape(self.totals.shape)
                if (
                    not line.endswith(b"\n")
                    or identity is None
                    or (settings, source) != (self._settings, identity)
                    or (totals[0, BAD] and not may_skip)
                    or any(f.tell() < n for f, n in zip(files, self._sizes(totals), strict=True))
                ):
                    break
                self.totals, done, end = totals, done + 1, end + len(line)
        if done:
            with open(self._journal, "ab") as file:
                file.truncate(end)
        else:
            self._journal.unlink(missing_ok=True)
        for staged, size in zip(files, self._sizes(self.totals), strict=True):
            staged.truncate(size)
        return done

    def append(self, run: Run, identity: str | None) -> None:
        for key, (tokens, lengths) in enumerate(zip(run.tokens, run.lengths, strict=True)):
            kept = lengths[lengths > 0].astype(_LENGTH)
            self._tokens[key].write(tokens.data)
            self._lengths[key].write(kept.data)
            self.totals[key, :BAD] += len(kept), len(tokens), len(lengths) - len(kept)
        self.totals[:, BAD] += len(run.faults)
        if run.is_last:
            self._unrecorded.append(json.dumps([self._settings, identity, self.totals.tolist()]))

    def record_finished_sources(self) -> None:
        lines, self._unrecorded = self._unrecorded, []
        if lines:
            for file in self._tokens + self._lengths:
                flush(file)
            with open(self._journal, "a") as journal:
                journal.writelines(f"{line}\n" for line in lines)

    def discard(self) -> None:
        self._journal.unlink(missing_ok=True)

    def publish(self, datasets: Sequence[str], record: TokenizerRecord) -> None:
        for staged in self._staged:
            with open(f"{staged}.idx", "wb") as index:
                write_index(index, np.fromfile(f"{staged}.len", _LENGTH), self._dtype)
            write_record(staged, record)
        publish_datasets(dict(zip(self._staged, datasets, strict=True)))

    def _sizes(self, totals: np.ndarray) -> list[int]:
        return [*totals[:, TOKENS] * self._dtype.itemsize, *totals[:, DOCUMENTS] * _LENGTH.itemsize]
