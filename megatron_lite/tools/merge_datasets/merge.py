"""Joining datasets: the result is what one job over all of their inputs would have written."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from megatron_lite.arguments.flags.preprocess import MergeConfig
from megatron_lite.data.corpus.sources import each_once
from megatron_lite.data.indexed import SUFFIXES, IndexedDataset, prefix_of, write_index
from megatron_lite.messages import UserError, log
from megatron_lite.outputs import Inputs, receipt_beside
from megatron_lite.tokenizer.record import TokenizerRecord, read_record, write_record
from megatron_lite.tools.preprocess.output import DatasetOutput, staging

_TASK = re.compile(r"(?P<stem>.*)-(?P<index>\d{5})-of-(?P<count>\d{5})(?P<key>_[^/]*_document)")
_STAGED_FILES = re.compile(r"merged\.(bin|idx|tokenizer)")


def merge(config: MergeConfig) -> None:
    prefixes, output = _prefixes(config.input), config.output_prefix
    inputs = Inputs(
        paths=[f"{prefix}.bin" for prefix in prefixes],
        also_read=[prefix + suffix for prefix in prefixes for suffix in SUFFIXES],
    )
    dataset = DatasetOutput("merge-datasets", output, inputs, config.overwrite)
    dataset.check(is_quick=True)
    _check_tasks(prefixes)
    parts = [IndexedDataset(prefix) for prefix in prefixes]
    for part in parts:
        part.check_documents()
    record = _common_record(parts)
    lengths = np.concatenate([part.lengths for part in parts])
    starts = np.cumsum([0] + [len(part.lengths) for part in parts])
    ends = [part.documents[1:] + start for part, start in zip(parts, starts, strict=False)]
    documents = np.concatenate([np.zeros(1, np.int64), *ends])

    with staging(output, _STAGED_FILES) as folder:
        staged = folder / "merged"
        with open(f"{staged}.bin", "wb") as tokens, open(f"{staged}.idx", "wb") as index:
            for part in parts:
                with part.bin_path.open("rb") as file:
                    shutil.copyfileobj(file, tokens, 2**22)
            write_index(index, lengths, parts[0].dtype, documents)
        if record:
            write_record(staged, record)
        dataset.publish(staged)
    counts = f"{len(documents) - 1:,} documents, {lengths.sum(dtype=np.int64):,} tokens"
    log.info("%s: %s from %d parts\ntrain with --data-path %s", output, counts, len(parts), output)


def _prefixes(inputs: Sequence[str]) -> list[str]:
    # A shell's `parts/*` names each dataset by all of its files, and the index stands for them.
    indexed = [given.removesuffix(".idx") for given in inputs if given.endswith(".idx")]
    companions = {prefix + suffix for prefix in indexed for suffix in SUFFIXES if suffix != ".idx"}
    companions |= {str(receipt_beside(prefix)) for prefix in indexed}
    names = [given for given in inputs if given not in companions]
    return each_once((prefix for given in names for prefix in _expand(given)), ".bin")


def _expand(given: str) -> list[str]:
    if not Path(given).is_dir():
        return [prefix_of(given)]
    files = [*Path(given).glob("[!.]*.idx"), *Path(given).glob("[!.]*.bin")]
    if not files:
        raise UserError(f"--input {given} holds no .bin and .idx files; give the parts' folder")
    return sorted({str(file.with_suffix("")) for file in files})


def _check_tasks(prefixes: Sequence[str]) -> None:
    """The parts of an array must all be there, and hold the same key."""
    tasks = [match for prefix in prefixes if (match := _TASK.fullmatch(prefix))]
    if len(keys := {task["key"] for task in tasks}) > 1:
        raise UserError(f"the parts hold several keys; merge one, as with *{min(keys)}.idx")
    arrays: dict[tuple[str, int], set[int]] = {}
    for task in tasks:
        arrays.setdefault((task["stem"], int(task["count"])), set()).add(int(task["index"]))
    if len({stem for stem, _ in arrays}) < len(arrays):
        raise UserError("the parts come from arrays of different sizes; delete the older ones")
    for (stem, count), present in arrays.items():
        if missing := sorted(set(range(count)) - present):
            listed = ",".join(map(str, missing))
            raise UserError(f"{stem} lacks the parts {listed} of {count}; run those tasks again")


def _common_record(parts: Sequence[IndexedDataset]) -> TokenizerRecord | None:
    """Refuses parts that differ in kind or tokenizer. None if any part has no record."""
    records = {part.prefix: record for part in parts if (record := read_record(part.prefix))}
    if len({part.holds_conversations for part in parts}) > 1:
        raise UserError("the parts are conversations and plain text; blend those in --data-path")
    if len({record.chat_template for record in records.values()}) > 1:
        raise UserError("the parts have several chat templates; make all with one --chat-template")
    kinds = {(r.fingerprint, r.eod): f"{prefix} has {r.name}" for prefix, r in records.items()}
    types = {part.dtype: f"{part.prefix} has {part.dtype} tokens" for part in parts}
    for differences in (list(kinds.values()), list(types.values())):
        if len(differences) > 1:
            raise UserError(f"{' but '.join(differences[:2])}; make all parts with one tokenizer")
    return records[parts[0].prefix] if len(records) == len(parts) else None
