"""The sources that the flags name, in an order that is the same on every machine.

A source is one file, on the disk or of a Hugging Face dataset. Jobs resume and share by sources.
"""

import glob
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from megatron_lite.arguments.flags.preprocess import CorpusConfig, JobConfig
from megatron_lite.data.corpus import formats
from megatron_lite.data.corpus.compression import Stream, unpacked
from megatron_lite.data.corpus.folders import COMPRESSED, corpus_files
from megatron_lite.data.corpus.splits import refuse_mixed_splits
from megatron_lite.messages import UserError, first_line, log
from megatron_lite.tokenizer.sources import import_extra

_READERS: dict[str, Callable[..., Iterable[tuple[int, Any]]]] = {
    "text": formats.plain_records,
    "json": formats.JsonRecords,
    "csv": formats.csv_records,
    "tsv": formats.csv_records,
}
_STANDARD_INPUT = "-"
_TEXT_NAME = re.compile(rf"(?i)\.(txt|text|md|markdown)({COMPRESSED})?$")
_TABLE_NAME = re.compile(rf"(?i)\.[ct]sv({COMPRESSED})?$")
_NEVER_EMPTY = re.compile(rf"(?i)({COMPRESSED}|\.parquet|\.arrow)$")
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')


class FileSource:
    """One file or pipe. Its bytes tell the compression, and its name mostly the format."""

    def __init__(self, path: str, corpus: CorpusConfig) -> None:
        self.path, self._corpus = path, corpus
        self.name = "standard input" if path == _STANDARD_INPUT else path
        self.unit = "line"  # what the number that comes with each record counts
        self.position = 0  # how much of `size` has been read
        self.size: int | None = None
        self.identity: str | None = None  # changes with the content; a pipe has none
        if path != _STANDARD_INPUT and Path(path).is_file():
            status = Path(path).stat()
            self.size = status.st_size
            self.identity = f"{Path(path).resolve()} {self.size} {status.st_mtime_ns}"

    def records(self) -> formats.Records:
        """Each with the number of its line or row."""
        with ExitStack() as stack:
            piped = self.path == _STANDARD_INPUT
            file = sys.stdin.buffer if piped else stack.enter_context(open(self.path, "rb"))
            raw = Stream(file, self.name)
            if len(raw.head) < 10 and _NEVER_EMPTY.search(self.path):
                raise UserError(f"{self.name} is truncated to {raw.position} bytes; fetch it again")
            stream = unpacked(raw)
            if formats.COLUMNAR.match(stream.head):
                self._refuse_separator()
                if stream is not raw or self.size is None:  # reading a table needs seeking
                    file = stack.enter_context(tempfile.TemporaryFile())
                    shutil.copyfileobj(stream, file)
                self.unit = "row"
                rows = formats.columnar_rows(file, self.name, self._corpus.json_keys)
                for number, (row, share) in enumerate(rows, 1):
                    self.position = int((self.size or 0) * share)
                    yield number, row
                return
            text = stream.text(self._corpus.encoding)
            start = stream.head.decode(text.encoding, "ignore")
            reader = _READERS[self._corpus.input_format or self._guess_format(start)]
            for record in reader(text, self.name, self._corpus):
                self.position = raw.position
                yield record

    def _guess_format(self, start: str) -> str:
        is_json = _STARTS_AS_JSON.match(start)
        if is_json or _TABLE_NAME.search(self.path):
            self._refuse_separator()
        if _TEXT_NAME.search(self.path) and is_json:
            raise UserError(
                f"{self.name} is named as plain text but starts as JSON; "
                "give --input-format json or --input-format text"
            )
        if _TEXT_NAME.search(self.path) or self._corpus.separator:
            return "text"
        return "csv" if _TABLE_NAME.search(self.path) and not is_json else "json"

    def _refuse_separator(self) -> None:
        if self._corpus.separator:
            raise UserError(
                f"{self.name} has records of its own; remove --document-separator, or give "
                "--input-format text"
            )


class HubSource:
    """One file of a streamed dataset, with the attributes of a `FileSource`."""

    unit, size, position = "row", 1, 0

    def __init__(self, dataset: Any, index: int, title: str, version: object) -> None:
        self._dataset, self._index = dataset, index
        self.name = f"{title}, file {index + 1} of {dataset.num_shards}"
        self.identity = f"{self.name} {version}"

    def records(self) -> formats.Records:
        with _explained(self.name, "run the job again to go on from this file"):
            yield from enumerate(self._dataset.shard(self._dataset.num_shards, self._index), 1)


Source = FileSource | HubSource


def find_sources(corpus: CorpusConfig) -> Sequence[Source]:
    if corpus.hf_dataset:
        return _hub_sources(corpus.hf_dataset, corpus.hf_config, corpus.hf_split)
    paths = (path for given in corpus.input for path in _expand(given, bool(corpus.input_format)))
    files = each_once(paths)
    if not corpus.mix_splits:
        refuse_mixed_splits(files)
    return [FileSource(path, corpus) for path in files]


def each_once(names: Iterable[str], suffix: str = "") -> list[str]:
    """Without the names that, with `suffix`, lead to the file of an earlier one."""
    firsts: dict[str, str] = {}
    for name in names:
        if (real := os.path.realpath(name + suffix)) in firsts:
            log.warning("%s is named twice, and is read once", name)
        firsts.setdefault(real, name)
    return list(firsts.values())


def share_of(sources: Sequence[Source], job: JobConfig) -> Sequence[Source]:
    """Neighbouring files, so that the tasks' parts in a row are the whole corpus in order."""
    count, index = job.task_count or 1, job.task_index or 0
    if count > len(sources):
        raise UserError(f"--task-count {count} needs as many files; give at most {len(sources)}")
    return sources[len(sources) * index // count : len(sources) * (index + 1) // count]


def _hub_sources(name: str, config: str | None, split: str) -> list[HubSource]:
    os.environ.setdefault("USE_TORCH", "0")  # else the library imports torch, to no use
    datasets = import_extra("datasets", "--hf-dataset")
    with _explained(name, "check it, --hf-config and --hf-split, or give its files to --input"):
        dataset = datasets.load_dataset(name, config, split=split, streaming=True)
    changed = max((path.lstat().st_mtime_ns for path in Path(name).rglob("*")), default=None)
    version = config, split, dataset.info.download_size, changed
    return [HubSource(dataset, index, name, version) for index in range(dataset.num_shards)]


@contextmanager
def _explained(name: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the library passes on those of the network and of each format
        raise UserError(f"cannot read the dataset {name} ({first_line(error)}); {remedy}") from None


def _expand(given: str, take_any: bool) -> list[str]:
    if given == _STANDARD_INPUT:
        return [given]
    path = os.path.expanduser(given)
    matches = [path] if os.path.exists(path) else sorted(glob.glob(path, recursive=True))
    if not matches:
        raise UserError(f"--input {given} matches no file; for a name on the hub, use --hf-dataset")
    files = []
    for match in matches:
        files += corpus_files(match, take_any) if os.path.isdir(match) else [match]
    if not files:
        raise UserError(
            f"--input {given} holds no .jsonl, .json, .txt, .md, .csv, .parquet or .arrow file; "
            "give the files themselves, or --input-format text or json"
        )
    return files
