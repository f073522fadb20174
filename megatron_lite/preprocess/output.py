"""Datasets are made in a folder beside their final name, and get that name only when whole."""

import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from megatron_lite.messages import UserError
from megatron_lite.tokenizer.record import SUFFIX

SUFFIXES = (".bin", SUFFIX, ".idx")  # the index last: with it, the files become a dataset
UNFINISHED = ".unfinished"
JOURNAL = "journal"


def refuse_overwriting(inputs: Iterable[str], prefix: str, datasets: Sequence[str]) -> None:
    outputs = [Path(dataset + suffix) for dataset in datasets for suffix in SUFFIXES]
    outputs += Path(prefix + UNFINISHED).rglob("*")
    taken = {os.path.realpath(path) for path in outputs}
    for path in inputs:
        if os.path.realpath(path) in taken:
            raise UserError(f"the output would overwrite the input {path}; change --output-prefix")


@contextmanager
def staging(prefix: str) -> Iterator[Path]:
    """The folder, which one job holds at a time. It outlives a failure only with a journal."""
    folder = Path(prefix + UNFINISHED)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / "lock", "w") as lock:
            with suppress(OSError):  # some cluster filesystems have no locks
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise UserError(
                        f"another job is writing {prefix}; wait, or change --output-prefix"
                    ) from None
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
        raise UserError(
            f"cannot write {prefix}: {error.strerror}; mend that, or change --output-prefix"
        ) from None


def sync(file: IO[Any]) -> None:
    file.flush()
    os.fsync(file.fileno())


def publish(staged: Path, dataset: str) -> None:
    # The old index goes first, so that it never describes the new tokens.
    Path(f"{dataset}.idx").unlink(missing_ok=True)
    Path(f"{dataset}{SUFFIX}").unlink(missing_ok=True)
    for suffix in SUFFIXES:
        if os.path.exists(f"{staged}{suffix}"):
            os.replace(f"{staged}{suffix}", f"{dataset}{suffix}")
