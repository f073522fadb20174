"""The preprocessing tool's own flags, and those of Megatron's tool that set nothing here."""

from dataclasses import dataclass

from megatron_lite.arguments.flag import REQUIRED, flag
from megatron_lite.arguments.flags.overwrite import OVERWRITE
from megatron_lite.arguments.flags.tokenizer import NO_EFFECT, REFUSED
from megatron_lite.arguments.foreign import foreign_flags
from megatron_lite.arguments.parser import ForeignFlag
from megatron_lite.messages import UserError

_IDLE_IN_PREPROCESSING = {
    "--workers share any input, and documents keep their order": (
        "--partitions= --keep-sequential-samples --chunk-size="
    ),
    "progress is shown by time": "--log-interval=",
    "sentences are never split": "--keep-newlines --lang=",
    "a dataset does not depend on padding": "--padded-vocab-size= --make-vocab-size-divisible-by=",
}
_REFUSED_IN_PREPROCESSING = {
    "sentence boundaries serve BERT and T5, and GPT trains on whole documents": "--split-sentences",
    "only the mmap format is written": "--dataset-impl=mmap",
}


def megatron_only_flags() -> dict[str, ForeignFlag]:
    """The flags of Megatron's preprocess_data.py that this tool refuses, or takes to no effect."""
    flags = foreign_flags(_IDLE_IN_PREPROCESSING | NO_EFFECT, _REFUSED_IN_PREPROCESSING | REFUSED)
    del flags["--use-gigatoken"]  # it has no effect in other tools, but has one here
    return flags


@dataclass(frozen=True, kw_only=True)
class JobConfig:
    """The datasets to write, and the processes that write them."""

    output_prefix: str = flag(
        REQUIRED, "write PREFIX_KEY_document.bin and .idx for each of --json-keys"
    )
    overwrite: bool = flag(False, OVERWRITE)
    append_eod: bool = flag(False, "end each document with the end-of-document token")
    ignore_keys: tuple[str, ...] = flag(
        (),
        "keys to leave out of each conversation and its messages, and not use or refuse",
    )
    workers: int | None = flag(None, "tokenizing processes (default: one a core)", at_least=1)
    use_gigatoken: bool = flag(
        False, "tokenize byte-level BPE faster, to identical ids; needs the gigatoken extra"
    )
    task_count: int | None = flag(
        None, "share the input files among this many tasks of a job array", at_least=1
    )
    task_index: int | None = flag(
        None, "which of the --task-count tasks this one is, from 0", at_least=0
    )

    def __post_init__(self) -> None:
        if self.task_count is None and self.task_index is None:
            return
        if self.task_count is None or self.task_index is None:
            raise UserError("give both --task-count and --task-index, or neither")
        if self.task_index >= self.task_count:
            raise UserError(
                f"--task-index {self.task_index} must be below --task-count {self.task_count}; "
                "number the tasks from 0"
            )

    @property
    def prefix(self) -> str:
        """`--output-prefix`, followed in a job array by this task's number."""
        if not self.task_count:
            return self.output_prefix
        return f"{self.output_prefix}-{self.task_index:05}-of-{self.task_count:05}"
