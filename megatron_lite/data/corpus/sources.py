"""Finding the files of the corpus that the flags name, in the same order on every machine.

A source is one file, on a disk, in a store or of a Hugging Face dataset. It is the unit by which a
job resumes, and by which the tasks of a job array share a corpus.
"""

import glob as local_glob
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Protocol

from megatron_lite.data.corpus.file_source import STANDARD_INPUT, FileSource
from megatron_lite.data.corpus.flags import CorpusConfig
from megatron_lite.data.corpus.folders import corpus_files
from megatron_lite.data.corpus.hub_source import hub_sources
from megatron_lite.data.corpus.records import BadRecord, Records, has_conversation, select_texts
from megatron_lite.data.corpus.splits import refuse_mixed_splits
from megatron_lite.messages import UserError, log
from megatron_lite.outputs import Inputs
from megatron_lite.storage import as_path, for_each, glob, is_url, real


class CorpusSource(Protocol):
    """One file of a corpus, local or streamed, that can be read as records."""

    name: str  # for messages
    unit: str  # "line" or "row": what the number that comes with each record counts
    size: int | None  # for the progress bar; a pipe has none
    identity: str | None  # changes whenever the content does; a pipe has none

    @property
    def position(self) -> int:
        """How much of `size` has been read."""

    def records(self) -> Records: ...


def open_corpus(corpus: CorpusConfig) -> tuple[CorpusConfig, Sequence[CorpusSource]]:
    """Find a corpus's sources, and return them with the config by which to read them.

    That config has `sft` set if the first record shows that the corpus holds conversations.
    """
    sources = _find_sources(corpus)
    if not corpus.sft and _holds_conversations(sources[0], corpus.json_keys):
        corpus = replace(corpus, sft=True)
        sources = _find_sources(corpus)  # which read more of a table's columns
    return corpus, sources


def corpus_inputs(corpus: CorpusConfig, sources: Sequence[CorpusSource]) -> Inputs:
    """Describe a corpus as the `Inputs` of a tool, which decide what the tool may overwrite."""
    if corpus.hf_dataset:
        words = [corpus.hf_dataset, corpus.hf_config, corpus.hf_split]
        return Inputs(names=[" ".join(word for word in words if word)])

    files = [source.name for source in sources if source.identity]
    pipes = {source.name for source in sources if not source.identity}
    paths = [
        os.path.expanduser(given)
        for given in corpus.input
        if given != STANDARD_INPUT and given not in pipes
    ]
    # What came through a pipe cannot be recognized when it comes again.
    return Inputs(paths=paths, also_read=files, is_final=bool(pipes))


def without_duplicates(names: Iterable[str], suffix: str = "") -> list[str]:
    """Drop each name that leads to the same file as an earlier one, once `suffix` is appended."""
    name_by_real_path: dict[str, str] = {}
    for name in names:
        real_path = real(name + suffix)
        if real_path in name_by_real_path:
            log.warning("%s is named twice, and is read once", name)
        else:
            name_by_real_path[real_path] = name
    return list(name_by_real_path.values())


def _find_sources(corpus: CorpusConfig) -> Sequence[CorpusSource]:
    if corpus.hf_dataset:
        return hub_sources(corpus.hf_dataset, corpus.hf_config, corpus.hf_split)
    paths = without_duplicates(_input_files(corpus))
    if not corpus.mix_splits:
        refuse_mixed_splits(paths)
    return for_each(lambda path: FileSource(path, corpus), paths)


def _input_files(corpus: CorpusConfig) -> Iterator[str]:
    for given in corpus.input:
        yield from _expand_input(given, any_suffix=bool(corpus.input_format))


def _expand_input(given: str, any_suffix: bool) -> list[str]:
    """List the files that one value of `--input` names, be it a file, a folder or a glob."""
    if given == STANDARD_INPUT:
        return [given]
    matches = _matches_of(given)
    if not matches:
        raise UserError(f"--input {given} matches no file; for a name on the hub, use --hf-dataset")

    files = []
    are_folders = for_each(lambda path: path.is_dir(), [as_path(match) for match in matches])
    for match, is_folder in zip(matches, are_folders, strict=True):
        if is_folder:
            files.extend(corpus_files(as_path(match), any_suffix))
        else:
            files.append(match)
    if not files:
        raise UserError(
            f"--input {given} holds no .jsonl, .json, .txt, .md, .csv, .xlsx, .parquet or .arrow "
            "file; give the files themselves, or --input-format text or json"
        )
    return files


def _matches_of(given: str) -> list[str]:
    """The file or folder of this very name, or else all that it matches as a glob, in order."""
    if is_url(given):
        if as_path(given).exists():
            return [given]
        return sorted(map(str, glob(given, recursive=True)))
    # As text, since a `Path` drops the last slash, by which a glob asks for folders alone.
    name = os.path.expanduser(given)
    if os.path.exists(name):
        return [name]
    return sorted(local_glob.glob(name, recursive=True))


def _holds_conversations(source: CorpusSource, keys: tuple[str, ...]) -> bool:
    """Whether the first record has messages under `keys`, or no plain text under `messages`."""
    if keys == ("text",) or len(keys) > 2:
        return False
    record = _first_record(source)
    if keys == ("messages",):
        return isinstance(select_texts(record, keys), BadRecord)
    return has_conversation(record, keys)


def _first_record(source: CorpusSource) -> object:
    """The source's first record, or None if there is none to be had without using it up."""
    if not source.identity:  # a pipe cannot be read twice
        return None
    try:
        _, record = next(source.records())
    except (UserError, OSError, StopIteration):  # the real reading will report this
        return None
    return record
