"""Cutting plain text into documents: by file, paragraph or line, or at a separator string."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import TextIO

from megatron_lite.data.corpus.decoding import UNDECODABLE, undecodable_reason
from megatron_lite.data.corpus.flags import CorpusConfig
from megatron_lite.data.corpus.records import BadRecord, Records, too_long_error
from megatron_lite.messages import UserError, log

_CHUNK_CHARACTERS = 2**16


def read_plain_text(file: TextIO, name: str, corpus: CorpusConfig) -> Records:
    """Yield each document of a text file as a record of one key, with its first line's number."""
    if len(corpus.json_keys) > 1:
        raise UserError(f"{name} is plain text, with no keys; give one of --json-keys")
    key = corpus.json_keys[0]
    limit = corpus.max_record_characters

    # Each way stops reading a document just past the limit, so an endless one cannot fill memory.
    documents: Iterable[tuple[int, str]]
    if corpus.separator:
        documents = _split_at_separator(file, corpus.separator, limit)
    elif corpus.text_document == "file":
        documents = [(1, file.read(limit + 1))]
    elif corpus.text_document == "paragraph":
        documents = _paragraphs(file, limit)
    else:
        documents = _nonblank_lines(file, limit)

    for line, text in documents:
        if len(text) > limit:
            raise too_long_error(name, line, limit)
        undecodable_at = text.find(UNDECODABLE)
        if undecodable_at >= 0:
            faulty_line = line + text.count("\n", 0, undecodable_at)
            yield faulty_line, BadRecord(undecodable_reason(file))
        else:
            yield line, {key: text}


def _numbered_lines(file: TextIO, limit: int) -> Iterator[tuple[int, str]]:
    """The file's lines, numbered from 1, with any line that exceeds `limit` cut just past it."""
    read_line = partial(file.readline, limit + 1)
    return enumerate(iter(read_line, ""), 1)


def _nonblank_lines(file: TextIO, limit: int) -> Iterator[tuple[int, str]]:
    for number, line in _numbered_lines(file, limit):
        if not line.isspace():
            yield number, line.removesuffix("\n")


def _paragraphs(file: TextIO, limit: int) -> Iterator[tuple[int, str]]:
    """Yield each block of consecutive non-blank lines, with the number of its first line."""
    lines: list[str] = []
    first_line = 0
    characters = 0
    for number, line in _numbered_lines(file, limit):
        if not lines:
            first_line = number
            characters = 0
        is_blank = line.isspace()
        if not is_blank:
            lines.append(line)
            characters += len(line)
        is_too_long = characters > limit + 1  # the last newline does not count
        if lines and (is_blank or is_too_long):
            yield first_line, "".join(lines).removesuffix("\n")
            lines = []
    if lines:
        yield first_line, "".join(lines).removesuffix("\n")


def _split_at_separator(file: TextIO, separator: str, limit: int) -> Iterator[tuple[int, str]]:
    """Yield each non-blank text between separators, with the number of its first line.

    A newline on either side of a separator belongs to the separator.
    """
    line = 1
    unfinished = ""  # the text after the last separator so far
    has_separator = False
    at_end = False
    while not at_end:
        # Reading as much again as is held keeps the time linear in a long document's length.
        chunk = file.read(max(_CHUNK_CHARACTERS, min(len(unfinished), limit)))
        at_end = not chunk
        texts = (unfinished + chunk).split(separator)
        if at_end and not has_separator:
            log.warning("a file has no separator %r, so it is one document", separator)
        if len(texts) > 1:
            has_separator = True

        # Besides a document, the last text may hold two newlines and the start of a separator.
        is_too_long = len(texts[-1]) > limit + 2 + len(separator)
        unfinished = ""
        if not at_end and not is_too_long:  # a text that is too long goes out to be refused
            unfinished = texts.pop()

        for text in texts:
            if text.strip():
                first_line = line + 1 if text.startswith("\n") else line
                yield first_line, text.removeprefix("\n").removesuffix("\n")
            line += text.count("\n") + separator.count("\n")
