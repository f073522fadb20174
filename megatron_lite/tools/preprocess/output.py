"""Writing datasets so that a stopped job leaves no half of one, and can go on.

They are made in a folder beside their final name, and get that name only when whole. A journal
there has a line for each source whose tokens are on the disk. A job that starts again keeps the
lines that match its settings and first sources, and cuts off what came after.
"""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np

from megatron_lite.data.indexed import SUFFIXES, UNFINISHED, write_index
from megatron_lite.files import flush, lock
from megatron_lite.messages import UserError, listed
from megatron_lite.outputs import Inputs, Output, receipt_beside
from megatron_lite.tokenizer.record import SUFFIX, TokenizerRecord, read_record, write_record

JOURNAL = "journal"
LOCK = "lock"
FLAG = "--output-prefix"
WRITER_FILES = re.compile(r"journal|\d+\.(bin|len|idx|tokenizer)")
DOCUMENTS, TOKENS, EMPTY, BAD = range(4)
_LENGTH = np.dtype("<u4")


class DatasetOutput:
    """The final files of one dataset, which are replaced only as `outputs.py` allows."""

    def __init__(self, tool: str, prefix: str, inputs: Inputs, overwrite: bool) -> None:
        self.prefix = prefix
        self._output = Output(tool, FLAG, receipt_beside(prefix), inputs, overwrite)
        self._record = Path(prefix + SUFFIX)

    def check(self, is_quick: bool = False) -> None:
        """Refuse before the work, unless a dataset there may turn out to be the very same one.

        That is worth finding out if some release of ours wrote it, or if the work `is_quick`.
        """
        files = [Path(self.prefix + suffix) for suffix in SUFFIXES]
        is_dataset = Path(f"{self.prefix}.idx").exists()
        self._output.check(files, may_match=self._has_own_record() or (is_quick and is_dataset))

    def publish(self, staged_prefix: Path) -> None:
        names = {}
        for suffix in SUFFIXES:
            staged = Path(f"{staged_prefix}{suffix}")
            if staged.exists():
                names[staged] = Path(self.prefix + suffix)
        # The record only describes the tokens, so it goes or stays as they do.
        exempt = [self._record] if self._has_own_record() else []
        self._output.publish(names, stale=[self._record], exempt=exempt)

    def _has_own_record(self) -> bool:
        try:
            return read_record(self.prefix) is not None
        except (UserError, OSError):
            return False


@contextmanager
def staging(prefix: str, own_files: re.Pattern[str]) -> Iterator[Path]:
    """A folder to work in, held by one job at a time. A failure keeps it if it has a journal.

    `own_files` matches the names that the job writes there. No other file is ever deleted.
    """
    folder = Path(prefix + UNFINISHED)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _refuse_strangers(folder, own_files)
        with open(folder / LOCK, "ab") as file:
            lock(file, f"another job is writing {prefix}; wait, or change {FLAG}")
            try:
                yield folder
                (folder / JOURNAL).unlink(missing_ok=True)
            finally:
                if not (folder / JOURNAL).exists():
                    _empty(folder, own_files)
    except OSError as error:
        if error.filename and not str(folder).startswith(str(error.filename)):
            raise
        message = f"cannot write {prefix}: {error.strerror}; mend that, or change {FLAG}"
        raise UserError(message) from None
    finally:
        with suppress(OSError):  # it still holds a journal, or another's files
            folder.rmdir()


def _refuse_strangers(folder: Path, own_files: re.Pattern[str]) -> None:
    """A job's folder gets its lock first and loses it last, so one without a lock is a user's."""
    names = sorted(os.listdir(folder))
    if LOCK in names:
        visible = [name for name in names if name != LOCK and not name.startswith(".")]
        names = [name for name in visible if not own_files.fullmatch(name)]
    if names:
        raise UserError(
            f"the job would work in {folder}, which holds {listed(names)} that it did not write; "
            f"move that folder, or change {FLAG}"
        )


def _empty(folder: Path, own_files: re.Pattern[str]) -> None:
    for name in filter(own_files.fullmatch, os.listdir(folder)):
        (folder / name).unlink()
    (folder / LOCK).unlink()


class Writer(ExitStack):
    """Appends to some datasets. `totals` has a row for each: DOCUMENTS, TOKENS, EMPTY and BAD."""

    def __init__(
        self, folder: Path, outputs: Sequence[DatasetOutput], dtype: np.dtype, settings: str
    ) -> None:
        super().__init__()
        self._journal, self._dtype, self._settings = folder / JOURNAL, dtype, settings
        self._staged = {folder / str(number): output for number, output in enumerate(outputs)}
        self._tokens = [self.enter_context(open(f"{path}.bin", "ab")) for path in self._staged]  # noqa: SIM115
        self._lengths = [self.enter_context(open(f"{path}.len", "ab")) for path in self._staged]  # noqa: SIM115
        self._unrecorded: list[str] = []
        self.totals = np.zeros((len(outputs), 4), np.int64)
        self.callback(self.write_journal)  # also after a fault, to keep what came before it

    def resume(self, identities: Sequence[str | None], may_skip: bool) -> int:
        """Cut the files back to the sources that are finished, and return how many those are."""
        files = self._tokens + self._lengths
        done = end = 0
        with suppress(OSError, ValueError, TypeError), open(self._journal, "rb") as journal:
            for line, identity in zip(journal, identities, strict=False):
                settings, source, counts = json.loads(line)
                totals = np.array(counts, np.int64).reshape(self.totals.shape)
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
            os.truncate(self._journal, end)
        else:
            self._journal.unlink(missing_ok=True)
        for staged, size in zip(files, self._sizes(self.totals), strict=True):
            staged.truncate(size)
        return done

    def append(self, tokens: list[np.ndarray], lengths: list[np.ndarray], bad: int) -> None:
        """For each dataset, its tokens and the lengths of its documents, empty ones included."""
        for number, (ids, sizes) in enumerate(zip(tokens, lengths, strict=True)):
            kept = sizes[sizes > 0].astype(_LENGTH)
            self._tokens[number].write(ids.data)
            self._lengths[number].write(kept.data)
            self.totals[number, :BAD] += len(kept), len(ids), len(sizes) - len(kept)
        self.totals[:, BAD] += bad

    def finish_source(self, identity: str | None) -> None:
        self._unrecorded.append(json.dumps([self._settings, identity, self.totals.tolist()]))

    def write_journal(self) -> None:
        lines, self._unrecorded = self._unrecorded, []
        if lines:
            for file in self._tokens + self._lengths:
                flush(file)
            with open(self._journal, "a") as journal:
                journal.writelines(f"{line}\n" for line in lines)

    def publish(self, record: TokenizerRecord, corpus: str) -> None:
        for (staged, output), totals in zip(self._staged.items(), self.totals, strict=True):
            if not totals[DOCUMENTS]:
                self._journal.unlink(missing_ok=True)  # there is nothing to go on with
                raise UserError(
                    f"no document for {output.prefix} in {corpus}: {totals[EMPTY]:,} were empty "
                    f"and {totals[BAD]:,} bad; check the input and --json-keys"
                )
            with open(f"{staged}.idx", "wb") as index:
                write_index(index, np.fromfile(f"{staged}.len", _LENGTH), self._dtype)
            write_record(staged, record)
        for staged, output in self._staged.items():
            output.publish(staged)

    def _sizes(self, totals: np.ndarray) -> list[int]:
        return [*totals[:, TOKENS] * self._dtype.itemsize, *totals[:, DOCUMENTS] * _LENGTH.itemsize]
