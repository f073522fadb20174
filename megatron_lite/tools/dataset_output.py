"""Publishing an indexed dataset so that a stopped tool never leaves half of one.

The preprocessing and merging tools write into a staging folder beside the final name, and rename
the files only once they are complete. For a store, that folder is in this machine's cache.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from megatron_lite.data.indexed import SUFFIXES, UNFINISHED
from megatron_lite.files import lock
from megatron_lite.messages import UserError, listed
from megatron_lite.outputs import Inputs, Output, receipt_beside
from megatron_lite.storage import Url, as_path, is_url
from megatron_lite.storage.transfer import local_stand_in
from megatron_lite.tokenizer.record import SUFFIX, read_record

JOURNAL = "journal"  # a staging folder with this file outlives a failure, so that a job can resume
_LOCK = "lock"
_FLAG = "--output-prefix"


class DatasetOutput:
    """The final .bin, .idx and tokenizer record of a dataset, guarded against overwriting.

    `outputs.py` has the rule for what may be replaced.
    """

    def __init__(self, tool: str, prefix: str, inputs: Inputs, overwrite: bool) -> None:
        self.prefix = prefix
        self._output = Output(tool, _FLAG, receipt_beside(prefix), inputs, overwrite)
        self._record_path = as_path(prefix + SUFFIX)

    def check(self, work_is_quick: bool = False) -> None:
        """Refuse, before the work starts, an existing dataset that may not be replaced.

        One that may turn out to have the very same bytes is left for `publish` to compare. That is
        worth the wait if it has our tokenizer record, or if `work_is_quick`.
        """
        paths = [as_path(self.prefix + suffix) for suffix in SUFFIXES]
        has_index = as_path(f"{self.prefix}.idx").exists()
        may_match = self._has_tokenizer_record() or (work_is_quick and has_index)
        self._output.check(paths, may_match=may_match)
        if is_url(self.prefix):  # on a disk, making the staging folder shows this
            self._output.require_writable()

    def publish(self, staged_prefix: Path) -> None:
        """Give the files at `staged_prefix` their final names, the index last."""
        final_by_staged = {}
        for suffix in SUFFIXES:
            staged = Path(f"{staged_prefix}{suffix}")
            if staged.exists():
                final_by_staged[staged] = as_path(self.prefix + suffix)
        # The record only describes the tokens, so it is replaced or kept along with them.
        exempt = [self._record_path] if self._has_tokenizer_record() else []
        self._output.publish(final_by_staged, stale=[self._record_path], exempt=exempt)

    def _has_tokenizer_record(self) -> bool:
        try:
            return read_record(self.prefix) is not None
        except (UserError, OSError):
            return False


def require_named(prefix: str) -> None:
    """Refuse a bare bucket as a prefix, since a suffix would make it the name of another."""
    path = as_path(prefix)
    if isinstance(path, Url) and not path.name:
        raise UserError(f"{_FLAG} {prefix} has no name for the files; give {prefix}/NAME")


@contextmanager
def staging_folder(prefix: str, own_files: re.Pattern[str]) -> Iterator[Path]:
    """Create and lock the folder PREFIX.unfinished for one job to work in, and remove it after.

    After a failure the folder stays if it holds a journal. `own_files` matches the names that the
    job writes there, and no other file is ever deleted.
    """
    folder = local_stand_in(as_path(prefix + UNFINISHED))
    journal = folder / JOURNAL
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _refuse_foreign_files(folder, own_files)
        with open(folder / _LOCK, "ab") as lock_file:
            lock(lock_file, f"another job is writing {prefix}; wait, or change {_FLAG}")
            try:
                yield folder
                journal.unlink(missing_ok=True)
            finally:
                if not journal.exists():
                    _delete_own_files(folder, own_files)
    except OSError as error:
        # A failed write names no file, and a failed mkdir names the folder or one above it.
        concerns_folder = not error.filename or str(folder).startswith(str(error.filename))
        if not concerns_folder:
            raise
        message = f"cannot write {prefix}: {error.strerror}; mend that, or change {_FLAG}"
        raise UserError(message) from None
    finally:
        with suppress(OSError):  # it still holds a journal, or someone else's files
            folder.rmdir()


def _refuse_foreign_files(folder: Path, own_files: re.Pattern[str]) -> None:
    """Refuse a staging folder that holds files which no job wrote."""
    names = sorted(os.listdir(folder))
    if _LOCK in names:
        visible = [name for name in names if name != _LOCK and not name.startswith(".")]
        foreign = [name for name in visible if not own_files.fullmatch(name)]
    else:  # a job's folder gets its lock first and loses it last, so this one is a user's
        foreign = names
    if foreign:
        raise UserError(
            f"the job would work in {folder}, which holds {listed(foreign)} that it did not write; "
            f"move that folder, or change {_FLAG}"
        )


def _delete_own_files(folder: Path, own_files: re.Pattern[str]) -> None:
    for name in os.listdir(folder):
        if own_files.fullmatch(name):
            (folder / name).unlink()
    (folder / _LOCK).unlink()
