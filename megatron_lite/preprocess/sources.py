"""What the flags name, as a list of sources whose order is the same on every machine."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from megatron_lite.flags.preprocess import CorpusConfig, JobConfig
from megatron_lite.messages import UserError, log
from megatron_lite.preprocess.files import (
    CORPUS_NAME,
    OTHER_CORPUS_NAME,
    STANDARD_INPUT,
    FileSource,
)
from megatron_lite.preprocess.hub import hub_sources
from megatron_lite.preprocess.output import SUFFIXES, UNFINISHED

_ABOUT_THE_CORPUS = re.compile(r"(readme|licen[cs]e|dataset_infos?)(\.\w+)?", re.IGNORECASE)


class Source(Protocol):
    name: str
    unit: str  # what the number that comes with each record counts
    identity: str | None  # changes with the content; None for what cannot be read again
    size: int | None  # in the unit of the progress bar
    position: int  # how much of that has been read

    def records(self) -> Iterator[tuple[int, Any]]: ...


def find_sources(corpus: CorpusConfig) -> Sequence[Source]:
    if corpus.hf_dataset:
        return hub_sources(corpus)
    paths: dict[str, str] = {}
    for given in corpus.input:
        found = _expand(given, take_any=bool(corpus.input_format))
        if not found:
            raise UserError(
                f"--input {given} holds no .jsonl, .json, .txt, .csv, .parquet or .arrow file; "
                "give the files themselves, or --input-format text or json"
            )
        for path in found:
            if (real := os.path.realpath(path)) in paths:
                log.warning("%s is named twice, and is read once", path)
            paths.setdefault(real, path)
    return [FileSource(path, corpus) for path in paths.values()]


def share_of(sources: Sequence[Source], job: JobConfig) -> Sequence[Source]:
    """Neighbouring files, so that the tasks' parts in a row are the whole corpus in order."""
    count, index = job.task_count or 1, job.task_index or 0
    if count > len(sources):
        raise UserError(f"--task-count {count} needs as many files; give at most {len(sources)}")
    return sources[len(sources) * index // count : len(sources) * (index + 1) // count]


def _expand(given: str, take_any: bool) -> list[str]:
    if given == STANDARD_INPUT:
        return [given]
    path = os.path.expanduser(given)
    matches = [path] if os.path.exists(path) else sorted(glob.glob(path, recursive=True))
    if not matches:
        raise UserError(f"--input {given} matches no file; for a name on the hub, use --hf-dataset")
    return [
        file
        for match in matches
        for file in (_files_in(match, take_any) if os.path.isdir(match) else [match])
    ]


def _files_in(folder: str, take_any: bool) -> list[str]:
    if Path(folder, "dataset_dict.json").exists():
        splits = [str(path.parent) for path in sorted(Path(folder).glob("*/state.json"))]
        if len(splits) > 1:
            raise UserError(f"--input {folder} holds several splits; give {' or '.join(splits)}")
    files = [p for p in _walk(Path(folder), ()) if p.suffix not in SUFFIXES and not _is_aside(p)]
    named = [path for path in files if not _ABOUT_THE_CORPUS.fullmatch(path.name)]
    # Beside a corpus of another kind, a table is more likely to describe it.
    taken = {path for path in named if take_any or CORPUS_NAME.search(path.name)}
    taken = taken or {path for path in named if OTHER_CORPUS_NAME.search(path.name)}
    if taken and (left := [str(path) for path in files if path not in taken]):
        log.warning("%d left out of %s, by name: %s", len(left), folder, " ".join(left[:5]))
    return sorted(map(str, taken))


def _is_aside(path: Path) -> bool:
    """What the datasets library keeps beside the rows that it has saved."""
    is_its = re.fullmatch(r"state\.json|dataset_info\.json|cache-.*\.arrow", path.name)
    marks = (path.with_name(name).exists() for name in ("state.json", "dataset_info.json"))
    return bool(is_its and all(marks)) or path.name == "dataset_dict.json"


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """Follows links, as the hub's cache is made of them, and stops at a folder it cannot read."""
    if folder.resolve() in above:
        return
    for path in sorted(folder.iterdir()):
        if not path.name.startswith((".", "__MACOSX")) and path.suffix != UNFINISHED:
            yield from _walk(path, (*above, folder.resolve())) if path.is_dir() else [path]
