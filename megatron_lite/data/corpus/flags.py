"""The flags that name a corpus and say how to read it, shared by every tool that reads one."""

import re
from dataclasses import dataclass

from megatron_lite.arguments.flag import flag
from megatron_lite.messages import UserError
from megatron_lite.storage import is_url

_ESCAPES = {r"\n": "\n", r"\r": "\r", r"\t": "\t", r"\f": "\f"}


@dataclass(frozen=True, kw_only=True)
class CorpusConfig:
    """The corpus and how to read it."""

    input: tuple[str, ...] = flag((), "the corpus's files, folders or globs; - is standard input")
    json_keys: tuple[str, ...] = flag(
        ("text",), "the keys or columns that hold text, as in meta.text; each makes a dataset"
    )
    sft: bool = flag(
        False,
        "read the records as conversations: --json-keys names one key with the messages, or two "
        "with a prompt and its answer",
    )
    input_format: str | None = flag(
        None,
        "the format of the input, whatever its files are named; a folder then gives files of any "
        "suffix. In tsv, quotes are ordinary text",
        choices=("json", "text", "csv", "tsv"),
    )
    mix_splits: bool = flag(False, "read files that are named as train and as test files together")
    text_document: str = flag(
        "file", "what makes one document of plain text", choices=("file", "paragraph", "line")
    )
    document_separator: str | None = flag(
        None,
        "the string between the documents of plain text, such as '<|endoftext|>', in place of "
        "--text-document; \\n is a newline",
    )
    special_tokens_in_text: bool = flag(False, "turn spelled-out special tokens into their ids")
    encoding: str = flag("utf-8", "the text encoding of files that have no byte-order mark")
    skip_bad_lines: bool = flag(False, "count bad records and go on, instead of stopping")
    max_record_mb: int = flag(256, "longest record, in millions of characters", at_least=1)
    hf_dataset: str | None = flag(None, "a Hugging Face dataset to stream, in place of --input")
    hf_config: str | None = flag(None, "the configuration of --hf-dataset, if it has several")
    hf_split: str = flag("train", "the split of --hf-dataset to read")

    def __post_init__(self) -> None:
        if bool(self.input) == bool(self.hf_dataset):
            raise UserError("give either --input or --hf-dataset")
        if is_url(self.hf_dataset):
            raise UserError(f"--hf-dataset {self.hf_dataset} is a URL; give it as --input")
        if self.input and (self.hf_config or self.hf_split != "train"):
            raise UserError("--hf-config and --hf-split choose within --hf-dataset; remove them")

        keys = self.json_keys
        has_duplicates = len({key.lower() for key in keys}) < len(keys)
        if has_duplicates or any("/" in key for key in keys):
            raise UserError("--json-keys become file names, so they must differ and have no /")

        may_be_text = not self.hf_dataset and self.input_format in (None, "text")
        if self.document_separator and (self.text_document != "file" or not may_be_text):
            raise UserError(
                "--document-separator is for plain text, in place of --text-document; remove one"
            )

        if self.sft and len(keys) > 2:
            raise UserError(
                "conversations have one or two --json-keys: the messages, or a prompt and its "
                "answer; keys such as system and input are read without being named"
            )
        if self.sft and keys == ("text",):
            object.__setattr__(self, "json_keys", ("messages",))
        check_encoding(self.encoding)

    @property
    def name(self) -> str:
        """What messages call the corpus."""
        if self.hf_dataset:
            return self.hf_dataset
        return self.input[0]

    @property
    def separator(self) -> str:
        """`--document-separator` with its backslash escapes expanded, or "" if it is not given."""
        if not self.document_separator:
            return ""
        separator = self.document_separator
        for escape, character in _ESCAPES.items():
            separator = separator.replace(escape, character)
        # Files are read with universal newlines, so the separator must have them too.
        return re.sub("\r\n?", "\n", separator)

    @property
    def max_record_characters(self) -> int:
        return self.max_record_mb * 10**6


def check_encoding(name: str) -> None:
    """Refuse a value of `--encoding` that Python does not know as a text encoding."""
    try:
        b"a".decode(name, "replace")
    except (LookupError, ValueError):
        raise UserError(f"--encoding {name} is unknown; try cp1252") from None
