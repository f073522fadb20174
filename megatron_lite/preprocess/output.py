"""Datasets are made in a folder beside their final name, and get that name only when whole."""

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from megatron_lite.files import lock, publish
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
        with open(folder / "lock", "wb") as file:
            lock(file, f"another job is writing {prefix}; wait, or change --output-prefix")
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


def publish_datasets(prefixes: Mapping[Path, str]) -> None:
    """From staged prefixes to final ones. Old indexes go first, lest they describe new tokens."""
    names = {Path(f"{old}{s}"): Path(new + s) for old, new in prefixes.items() for s in SUFFIXES}
    stale = [Path(prefix + suffix) for prefix in prefixes.values() for suffix in (".idx", SUFFIX)]
    publish({staged: final for staged, final in names.items() if staged.exists()}, stale)
