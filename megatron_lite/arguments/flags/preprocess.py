"""The flags of the tools that write datasets."""

import io
import os
import re
from dataclasses import dataclass
from pathlib import Path

from megatron_lite.arguments.flag import REQUIRED, flag
from megatron_lite.messages import UserError

NO_EFFECT = {
    "--workers share any input, and documents keep their order": (
        "--partitions= --keep-sequential-samples --chunk-size="
    ),
    "progress is shown by time": "--log-interval=",
    "sentences are never split": "--keep-newlines --lang=",
    "a dataset does not depend on padding": "--padded-vocab-size= --make-vocab-size-divisible-by=",
}
REFUSED = {
    "sentence boundaries serve BERT and T5, and GPT trains on whole documents": "--split-sentences",
    "only the mmap format is written": "--dataset-impl=mmap",
}
REFUSED_IN_MERGE = {"only text datasets are merged": "--multimodal"}
OVERWRITE = "replace files that this tool did not write from the same input; never the input itself"


@dataclass(frozen=True, kw_only=True)
class CorpusConfig:
    """The corpus."""

    input: tuple[str, ...] = flag((), "files, folders or globs; - is standard input")
    json_keys: tuple[str, ...] = flag(
        ("text",), "the keys or columns that hold text, as in meta.text; each makes a dataset"
    )
    sft: bool = flag(
        False, "the records are conversations: one key has messages, or two a prompt and its answer"
    )
    input_format: str | None = flag(
        None,
        "for files whose names do not say; a folder gives all files. In tsv, quotes are text",
        choices=("json", "text", "csv", "tsv"),
    )
    mix_splits: bool = flag(False, "read files that are named as train and as test files together")
    text_document: str = flag(
        "file", "what makes one document of plain text", choices=("file", "paragraph", "line")
    )
    document_separator: str | None = flag(
        None, "or what stands between documents, such as '<|endoftext|>'; \\n is a newline"
    )
    special_tokens_in_text: bool = flag(False, "turn spelled-out special tokens into their ids")
    encoding: str = flag("utf-8", "of files that have no byte-order mark")
    skip_bad_lines: bool = flag(False, "count bad records and go on, instead of stopping")
    max_record_mb: int = flag(256, "longest record, in millions of characters", at_least=1)
    hf_dataset: str | None = flag(None, "a Hugging Face dataset to stream, in place of --input")
    hf_config: str | None = flag(None, "its configuration, if it has several")
    hf_split: str = flag("train", "its split")

    def __post_init__(self) -> None:
        if bool(self.input) == bool(self.hf_dataset):
            raise UserError("give either --input or --hf-dataset")
        if self.input and (self.hf_config or self.hf_split != "train"):
            raise UserError("--hf-config and --hf-split choose within --hf-dataset; remove them")
        keys = self.json_keys
        if len({key.lower() for key in keys}) < len(keys) or "/" in "".join(keys):
            raise UserError("--json-keys become file names, so they must differ and have no /")
        is_text = not self.hf_dataset and self.input_format in (None, "text")
        if self.document_separator and (self.text_document != "file" or not is_text):
            raise UserError(
                "--document-separator is for plain text, in place of --text-document; remove one"
            )
        if self.sft and (len(keys) > 2 or self.special_tokens_in_text):
            raise UserError(
                "conversations have one or two --json-keys, and no --special-tokens-in-text"
            )
        if self.sft and keys == ("text",):
            object.__setattr__(self, "json_keys", ("messages",))
        check_encoding(self.encoding)

    @property
    def name(self) -> str:
        return self.hf_dataset or self.input[0]

    @property
    def separator(self) -> str:
        escapes = {r"\n": "\n", r"\r": "\r", r"\t": "\t", r"\f": "\f"}
        text = re.sub(r"\\[nrtf]", lambda found: escapes[found[0]], self.document_separator or "")
        return re.sub("\r\n?", "\n", text)  # as the files are read

    @property
    def max_record_characters(self) -> int:
        return self.max_record_mb * 10**6


def check_encoding(name: str) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise UserError(f"--encoding {name} is unknown; try cp1252") from None


@dataclass(frozen=True, kw_only=True)
class JobConfig:
    """The output and the job."""

    output_prefix: str = flag(REQUIRED, "writes PREFIX_KEY_document.bin and .idx")
    overwrite: bool = flag(False, OVERWRITE)
    append_eod: bool = flag(False, "end each document with the end-of-document token")
    workers: int | None = flag(None, "tokenizing processes (default: one a core)", at_least=1)
    use_gigatoken: bool = flag(False, "the same ids, faster, for byte-level BPE; it is an extra")
    task_count: int | None = flag(None, "share the files among this many tasks", at_least=1)
    task_index: int | None = flag(None, "which of those tasks this is, from 0", at_least=0)

    def __post_init__(self) -> None:
        if (self.task_count is None) != (self.task_index is None):
            raise UserError("give both --task-count and --task-index, or neither")
        if self.task_count and (self.task_index or 0) >= self.task_count:
            raise UserError(
                f"--task-index {self.task_index} must be below --task-count {self.task_count}; "
                "number the tasks from 0"
            )

    @property
    def prefix(self) -> str:
        if not self.task_count:
            return self.output_prefix
        return f"{self.output_prefix}-{self.task_index:05}-of-{self.task_count:05}"


@dataclass(frozen=True, kw_only=True)
class VocabularyConfig:
    """The tokenizer to train."""

    output: Path = flag(REQUIRED, "a folder that holds no other tokenizer")
    overwrite: bool = flag(False, OVERWRITE)
    vocab_size: int = flag(32768, "its tokens, with the bytes and the special ones", at_most=2**24)
    special_tokens: tuple[str, ...] = flag((), "more of them, after the end token and the roles")
    sample_mb: int = flag(200, "the most text to learn from, drawn from all the corpus", at_least=1)

    def __post_init__(self) -> None:
        if self.vocab_size < (least := 256 + len(self.reserved)):
            raise UserError(f"--vocab-size must be at least {least}, for bytes and special tokens")
        if any(len(name) < 2 or name.isalpha() for name in self.special_tokens):
            raise UserError("--special-tokens must differ from ordinary ones; write <|name|>")
        for name in self.special_tokens:
            try:
                name.encode()
            except UnicodeEncodeError:
                raise UserError(
                    f"--special-tokens {os.fsencode(name)!r} is not text in this locale; "
                    "type it as UTF-8, and set LC_ALL=C.UTF-8"
                ) from None

    @property
    def reserved(self) -> list[str]:
        """The end of document, and what the default chat template begins a turn with."""
        usual = "<|endoftext|>", "<|system|>", "<|user|>", "<|assistant|>"
        return list(dict.fromkeys([*usual, *self.special_tokens]))


@dataclass(frozen=True, kw_only=True)
class MergeConfig:
    """Merging."""

    input: tuple[str, ...] = flag(REQUIRED, "datasets, or folders of them, joined in this order")
    output_prefix: str = flag(REQUIRED, "writes PREFIX.bin and PREFIX.idx")
    overwrite: bool = flag(False, OVERWRITE)
