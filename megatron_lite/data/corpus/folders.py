"""Choosing, by their names, which of a folder's files belong to the corpus."""

import re
from collections.abc import Iterator
from pathlib import Path

from megatron_lite.data.corpus.compression import has_suffix
from megatron_lite.data.indexed import SUFFIXES, UNFINISHED
from megatron_lite.messages import UserError, listed, log
from megatron_lite.storage import AnyPath, Url

_DOCUMENTATION = re.compile(r"(readme|licen[cs]e|dataset_infos?)(\.\w+)?", re.IGNORECASE)
_SAVED_DATASET_METADATA = re.compile(r"state\.json|dataset_info\.json|cache-.*\.arrow")
_MANY_FILES = 5

Files = dict[AnyPath, int]  # each with its size in bytes


def corpus_files(folder: AnyPath, any_suffix: bool) -> list[str]:
    """List the corpus files in and below a folder, sorted by path.

    These are the files with the suffix of a corpus format, or with `any_suffix` all files but
    documentation, metadata and tokenized datasets. Refuses a folder that would be mostly left out.
    """
    _refuse_several_saved_splits(folder)
    files = {
        path: size
        for path, size in _files_below(folder).items()
        if path.suffix not in SUFFIXES and not _is_saved_dataset_metadata(path)
    }
    candidates = {path: files[path] for path in files if not _DOCUMENTATION.fullmatch(path.name)}
    chosen = candidates if any_suffix else _choose_by_suffix(candidates)
    if not chosen:
        return []

    rejected = {path: size for path, size in candidates.items() if path not in chosen}
    if _outweigh(rejected, chosen):
        raise UserError(
            f"--input {folder} would be mostly left out: {len(chosen):,} of its "
            f"{len(candidates):,} files are named like a corpus, and these are not: "
            f"{listed([str(path) for path in rejected])}; give a glob of the files that you mean, "
            "or --input-format to read them all"
        )
    left_out = [str(path) for path in files if path not in chosen]
    if left_out:
        log.warning("%d left out of %s, by name: %s", len(left_out), folder, " ".join(left_out[:5]))
    return sorted(str(path) for path in chosen)


def _refuse_several_saved_splits(folder: AnyPath) -> None:
    """Refuse a `DatasetDict` that the datasets library saved, if it has more than one split."""
    if not (folder / "dataset_dict.json").exists():
        return
    splits = sorted(str(path.parent) for path in folder.glob("*/state.json"))
    if len(splits) > 1:
        raise UserError(f"--input {folder} holds several splits; give {' or '.join(splits)}")


def _choose_by_suffix(files: Files) -> Files:
    """Choose the files whose suffixes mark them as the corpus.

    Plain text, JSON Lines and Parquet are always chosen. Markdown, .json files and tables often
    only describe a corpus of another kind, so they are chosen by what else the folder holds.
    """
    texts = _with_suffix(files, "txt|text")
    markdown = _with_suffix(files, "md|markdown")
    record_files = _with_suffix(files, "jsonl|ndjson|parquet|pq")
    json_files = _with_suffix(files, "json")
    tables = _with_suffix(files, "csv|tsv|arrow")
    if not tables:  # beside CSV files, a workbook may be what they were saved from
        tables = _with_suffix(files, "xlsx")

    if _outweigh(markdown, record_files | json_files | tables):
        if _outweigh(json_files, markdown | texts):
            return markdown | texts | record_files | json_files
        return markdown | texts | record_files
    if texts or record_files or json_files:
        return texts | record_files | json_files
    return tables


def _with_suffix(files: Files, suffixes: str) -> Files:
    return {path: size for path, size in files.items() if has_suffix(path.name, suffixes)}


def _outweigh(files: Files, others: Files) -> bool:
    """Whether `files` have more bytes than `others`, or are many and outnumber them."""
    if not files:
        return False
    if len(files) >= _MANY_FILES and len(files) > len(others):
        return True
    return sum(files.values()) > sum(others.values())


def _is_saved_dataset_metadata(path: AnyPath) -> bool:
    """Whether a file is metadata or a cache that the datasets library keeps beside saved rows."""
    if path.name == "dataset_dict.json":
        return True
    if not _SAVED_DATASET_METADATA.fullmatch(path.name):
        return False
    return path.with_name("state.json").exists() and path.with_name("dataset_info.json").exists()


def _files_below(folder: AnyPath) -> Files:
    """The files in and below a folder, but for hidden ones and those of unfinished jobs."""
    if isinstance(folder, Url):
        return {
            folder / name: entry.size
            for name, entry in folder.files_below().items()
            if not any(map(_is_passed_over, name.split("/")))
        }
    sizes: Files = {}
    for path in _walk(folder, ancestors=()):
        sizes[path] = path.stat().st_size if path.exists() else 0  # a link may be broken
    return sizes


def _is_passed_over(name: str) -> bool:
    return name.startswith((".", "~$", "__MACOSX")) or name.endswith(UNFINISHED)


def _walk(folder: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    """Yield the files in and below a local folder that are not passed over.

    It follows links, as the Hugging Face cache is made of them, and `ancestors` stops a cycle.
    Unlike with `os.walk`, an unreadable folder is an error.
    """
    real_folder = folder.resolve()
    if real_folder in ancestors:
        return
    for path in sorted(folder.iterdir()):
        if _is_passed_over(path.name):
            continue
        if path.is_dir():
            yield from _walk(path, (*ancestors, real_folder))
        else:
            yield path
