"""Writing datasets so that a stopped job leaves no half of one, and can go on.

They are made in a folder beside their final name, and get that name only when whole. A journal
there has a line for each source whose tokens are on the disk. A job that starts again keeps the
lines that match its settings and first sources, and cuts off what came after.
"""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np

from megatron_lite.data.indexed import write_index
from megatron_lite.files import flush, lock, publish
from megatron_lite.messages import UserError
from megatron_lite.tokenizer.record import SUFFIX, TokenizerRecord, write_record

SUFFIXES = (".bin", SUFFIX, ".idx")  # the index last: with it, the files become a dataset
UNFINISHED = ".unfinished"
JOURNAL = "journal"
DOCUMENTS, TOKENS, EMPTY, BAD = range(4)
_LENGTH = np.dtype("<u4")


def refuse_overwriting(inputs: Iterable[str], prefix: str, datasets: Sequence[str]) -> None:
    outputs = [Path(dataset + suffix) for dataset in datasets for suffix in SUFFIXES]
    outputs += Path(prefix + UNFINISHED).rglob("*")
    taken = {os.path.realpath(path) for path in outputs}
    for path in inputs:
        if os.path.realpath(path) in taken:
            raise UserError(f"the output would overwrite the input {path}; change --output-prefix")


@contextmanager
def staging(prefix: str, flag: str = "--output-prefix") -> Iterator[Path]:
    """A folder to work in, held by one job at a time. A failure keeps it if it has a journal."""
    folder = Path(prefix + UNFINISHED)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / "lock", "wb") as file:
            lock(file, f"another job is writing {prefix}; wait, or change {flag}")
            try:
                yield folder
                (folder / JOURNAL).unlink(missing_ok=True)
            finally:
                if not (folder / JOURNAL).exists():
                    (folder / "lock").unlink()
                    shutil.rmtree(folder, ignore_errors=True)
    except OSError as error:
        if error.filename and not str(folder).startswith(str(error.filename)):
            raise
        message = f"cannot write {prefix}: {error.strerror}; mend that, or change {flag}"
        raise UserError(message) from None


def publish_datasets(prefixes: Mapping[Path, str]) -> None:
    """From staged prefixes to final ones. Old indexes go first, lest they describe new tokens."""
    names = {Path(f"{old}{s}"): Path(new + s) for old, new in prefixes.items() for s in SUFFIXES}
    stale = [Path(prefix + suffix) for prefix in prefixes.values() for suffix in (".idx", SUFFIX)]
    publish({staged: final for staged, final in names.items() if staged.exists()}, stale)


class Writer(ExitStack):
    """Appends to some datasets. `totals` has a row for each: DOCUMENTS, TOKENS, EMPTY and BAD."""

    def __init__(self, folder: Path, names: Sequence[str], dtype: np.dtype, settings: str) -> None:
        super().__init__()
        self._journal, self._dtype, self._settings = folder / JOURNAL, dtype, settings
        self._staged = {folder / str(number): name for number, name in enumerate(names)}
        self._tokens = [self.enter_context(open(f"{path}.bin", "ab")) for path in self._staged]  # noqa: SIM115
        self._lengths = [self.enter_context(open(f"{path}.len", "ab")) for path in self._staged]  # noqa: SIM115
        self._unrecorded: list[str] = []
        self.totals = np.zeros((len(names), 4), np.int64)
        self.callback(self.write_journal)  # also after a fault, to keep what came before it

    def resume(self, identities: Sequence[str | None], may_skip: bool) -> int:
        """Cut the files back to the sources that are finished, and return how many those are."""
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
        for (staged, name), totals in zip(self._staged.items(), self.totals, strict=True):
            if not totals[DOCUMENTS]:
                self._journal.unlink(missing_ok=True)  # there is nothing to go on with
                raise UserError(
                    f"no document for {name} in {corpus}: {totals[EMPTY]:,} were empty and "
                    f"{totals[BAD]:,} bad; check the input and --json-keys"
                )
            with open(f"{staged}.idx", "wb") as index:
                write_index(index, np.fromfile(f"{staged}.len", _LENGTH), self._dtype)
            write_record(staged, record)
        publish_datasets(self._staged)

    def _sizes(self, totals: np.ndarray) -> list[int]:
        return [*totals[:, TOKENS] * self._dtype.itemsize, *totals[:, DOCUMENTS] * _LENGTH.itemsize]
