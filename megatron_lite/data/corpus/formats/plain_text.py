"""Cutting plain text into documents: by file, paragraph or line, or at a separator string."""

from collections.abc import Iterator
from itertools import chain

from megatron_lite.data.corpus.decoding import UNDECODABLE, TextFile
from megatron_lite.data.corpus.flags import CorpusConfig
from megatron_lite.data.corpus.records import Records, too_long_error
from megatron_lite.messages import UserError, log


def read_plain_text(file: TextFile, corpus: CorpusConfig) -> Records:
    """Yield each document of a text file as a record of one key, with its first line's number."""
    if len(corpus.json_keys) > 1:
        raise UserError(f"{file.name} is plain text, with no keys; give one of --json-keys")

    documents: Iterator[tuple[int, str]]
    if corpus.separator:
        documents = _between_separators(file, corpus.separator)
    elif corpus.text_document == "file":
        documents = enumerate(file.split(""), 1)
    elif corpus.text_document == "paragraph":
        documents = _paragraphs(file)
    else:
        documents = ((line, text) for line, text in enumerate(file.split("\n"), 1) if text.strip())

    for line, text in documents:
        if UNDECODABLE in text:
            yield line + text.count("\n", 0, text.index(UNDECODABLE)), file.undecodable
        else:
            yield line, {corpus.json_keys[0]: text}


def _paragraphs(file: TextFile) -> Iterator[tuple[int, str]]:
    """Yield each block of consecutive non-blank lines, with the number of its first line."""
    lines: list[str] = []
    characters = 0
    for number, line in enumerate(chain(file.split("\n"), [""]), 1):
        if line and not line.isspace():
            lines.append(line)
            characters += len(line) + 1
            if characters > file.limit + 1:
                raise too_long_error(file.name, number + 1 - len(lines), file.limit)
        elif lines:
            yield number - len(lines), "\n".join(lines)
            lines = []
            characters = 0


def _between_separators(file: TextFile, separator: str) -> Iterator[tuple[int, str]]:
    """Yield each non-blank text between separators, less a newline at either end."""
    line = 1
    count = 0
    for text in file.split(separator):
        count += 1
        if text.strip():
            first_line = line + 1 if text.startswith("\n") else line
            yield first_line, text.removeprefix("\n").removesuffix("\n")
        line += text.count("\n") + separator.count("\n")
    if count == 1:
        log.warning("a file has no separator %r, so it is one document", separator)
