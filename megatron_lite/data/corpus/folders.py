"""Which of a folder's files are the corpus. Their names decide."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from megatron_lite.data.indexed import SUFFIXES, UNFINISHED
from megatron_lite.messages import UserError, listed, log

COMPRESSED = r"\.(gz|gzip|xz|bz2|zst|zstd)"
_ABOUT_THE_CORPUS = re.compile(r"(readme|licen[cs]e|dataset_infos?)(\.\w+)?", re.IGNORECASE)
_MANY_FILES = 5


def corpus_files(folder: str, take_any: bool) -> list[str]:
    """The files that are named like a corpus; with `take_any`, those of any suffix."""
    if Path(folder, "dataset_dict.json").exists():
        splits = [str(path.parent) for path in sorted(Path(folder).glob("*/state.json"))]
        if len(splits) > 1:
            raise UserError(f"--input {folder} holds several splits; give {' or '.join(splits)}")
    found = _walk(Path(folder), ())
    files = [path for path in found if path.suffix not in SUFFIXES and not _is_metadata(path)]
    candidates = [path for path in files if not _ABOUT_THE_CORPUS.fullmatch(path.name)]
    taken = set(candidates if take_any else _by_suffix(candidates))
    if not taken:
        return []
    others = [path for path in candidates if path not in taken]
    if _outweigh(others, list(taken)):
        raise UserError(
            f"--input {folder} would be mostly left out: {len(taken):,} of its "
            f"{len(candidates):,} files are named like a corpus, and these are not: "
            f"{listed([str(path) for path in others])}; give a glob of the files that you mean, "
            "or --input-format to read them all"
        )
    if left := [str(path) for path in files if path not in taken]:
        log.warning("%d left out of %s, by name: %s", len(left), folder, " ".join(left[:5]))
    return sorted(map(str, taken))


def _by_suffix(files: Sequence[Path]) -> list[Path]:
    """Beside a corpus of another kind, Markdown, tables and JSON are likely to describe it."""
    texts = _with_suffix(files, "txt|text")
    markdown = _with_suffix(files, "md|markdown")
    records = _with_suffix(files, "jsonl|ndjson|parquet|pq")
    json_files = _with_suffix(files, "json")
    tables = _with_suffix(files, "csv|tsv|arrow")
    if _outweigh(markdown, records + json_files + tables):
        if _outweigh(json_files, markdown + texts):
            return markdown + texts + records + json_files
        return markdown + texts + records
    return texts + records + json_files or tables


def _with_suffix(files: Sequence[Path], suffixes: str) -> list[Path]:
    name = re.compile(rf"\.({suffixes})({COMPRESSED})?$", re.IGNORECASE)
    return [path for path in files if name.search(path.name)]


def _outweigh(files: Sequence[Path], others: Sequence[Path]) -> bool:
    """Whether they are the larger part of the two: by their size, or if many by their number."""
    if not files:
        return False
    if len(files) >= _MANY_FILES and len(files) > len(others):
        return True
    return _size(files) > _size(others)


def _size(files: Sequence[Path]) -> int:
    return sum(path.stat().st_size for path in files if path.exists())  # a link may be broken


def _is_metadata(path: Path) -> bool:
    """What the datasets library keeps beside the rows that it has saved."""
    is_its = re.fullmatch(r"state\.json|dataset_info\.json|cache-.*\.arrow", path.name)
    marks = (path.with_name(name).exists() for name in ("state.json", "dataset_info.json"))
    return bool(is_its and all(marks)) or path.name == "dataset_dict.json"


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """Follows links, as the hub's cache is made of them. An unreadable folder is an error."""
    if folder.resolve() in above:
        return
    for path in sorted(folder.iterdir()):
        if not path.name.startswith((".", "__MACOSX")) and path.suffix != UNFINISHED:
            yield from _walk(path, (*above, folder.resolve())) if path.is_dir() else [path]
