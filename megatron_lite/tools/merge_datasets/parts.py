"""Finding the datasets that are to be merged, and checking that they belong together."""

import re
from collections.abc import Sequence
from glob import has_magic

from megatron_lite.data.corpus.sources import without_duplicates
from megatron_lite.data.indexed import SUFFIXES, IndexedDataset, prefix_of
from megatron_lite.messages import UserError
from megatron_lite.outputs import receipt_beside
from megatron_lite.storage import AnyPath, as_path, glob, is_url
from megatron_lite.tokenizer.record import TokenizerRecord, read_record

# The prefix that one task of a preprocessing job array writes.
_TASK_PREFIX = re.compile(
    r"(?P<stem>.*)-(?P<index>\d{5})-of-(?P<count>\d{5})(?P<key>_[^/]*_document)"
)


def find_prefixes(inputs: Sequence[str]) -> list[str]:
    """List the prefix of each dataset that `--input` names, once each and in order."""
    inputs = [name for given in inputs for name in _expanded(given)]
    # A shell's `parts/*` names each dataset by all of its files, and the index stands for them.
    companions: set[str] = set()
    for given in inputs:
        if given.endswith(".idx"):
            prefix = given.removesuffix(".idx")
            companions.update(prefix + suffix for suffix in SUFFIXES if suffix != ".idx")
            companions.add(str(receipt_beside(prefix)))

    prefixes = []
    for given in inputs:
        if given in companions:
            continue
        if as_path(given).is_dir():
            prefixes.extend(_prefixes_in_folder(given))
        else:
            prefixes.append(prefix_of(given))
    return without_duplicates(prefixes, ".bin")


def _expanded(given: str) -> list[str]:
    """The matches of a glob in a store, which no shell can expand. Any other name stays."""
    if not is_url(given) or not has_magic(given):
        return [given]
    return sorted(map(str, glob(given))) or [given]


def _prefixes_in_folder(folder: str) -> list[str]:
    path = as_path(folder)
    files: list[AnyPath] = [*path.glob("[!.]*.idx"), *path.glob("[!.]*.bin")]
    if not files:
        raise UserError(f"--input {folder} holds no .bin and .idx files; give the parts' folder")
    return sorted({str(file.with_suffix("")) for file in files})


def check_job_arrays(prefixes: Sequence[str]) -> None:
    """Refuse the parts of a job array if some are missing, or if they mix keys or array sizes."""
    keys = set()
    indexes_by_array: dict[tuple[str, int], set[int]] = {}  # by stem and number of tasks
    for prefix in prefixes:
        task = _TASK_PREFIX.fullmatch(prefix)
        if task:
            keys.add(task["key"])
            array = (task["stem"], int(task["count"]))
            indexes_by_array.setdefault(array, set()).add(int(task["index"]))

    if len(keys) > 1:
        raise UserError(f"the parts hold several keys; merge one, as with *{min(keys)}.idx")
    stems = {stem for stem, _ in indexes_by_array}
    if len(stems) < len(indexes_by_array):
        raise UserError("the parts come from arrays of different sizes; delete the older ones")
    for (stem, count), present in indexes_by_array.items():
        missing = ",".join(str(index) for index in range(count) if index not in present)
        if missing:
            raise UserError(f"{stem} lacks the parts {missing} of {count}; run those tasks again")


def common_tokenizer_record(parts: Sequence[IndexedDataset]) -> TokenizerRecord | None:
    """Return the tokenizer record that the parts share, or None if any part lacks one.

    Refuses parts that differ in tokenizer, chat template or token type, or that mix conversations
    with plain text.
    """
    records: dict[str, TokenizerRecord] = {}
    for part in parts:
        record = read_record(part.prefix)
        if record:
            records[part.prefix] = record

    if len({part.holds_conversations for part in parts}) > 1:
        raise UserError("the parts are conversations and plain text; blend those in --data-path")
    if len({record.chat_template for record in records.values()}) > 1:
        raise UserError("the parts have several chat templates; make all with one --chat-template")
    example_by_tokenizer = {
        (record.fingerprint, record.eod): f"{prefix} has {record.name}"
        for prefix, record in records.items()
    }
    _refuse_several_tokenizers(list(example_by_tokenizer.values()))
    example_by_dtype = {part.dtype: f"{part.prefix} has {part.dtype} tokens" for part in parts}
    _refuse_several_tokenizers(list(example_by_dtype.values()))

    if len(records) < len(parts):
        return None
    return records[parts[0].prefix]


def _refuse_several_tokenizers(examples: Sequence[str]) -> None:
    """Refuse if there is more than one example, each of which describes a part of its own kind."""
    if len(examples) > 1:
        raise UserError(f"{examples[0]} but {examples[1]}; make all parts with one tokenizer")
