"""Concatenating indexed datasets into what one job over all of their inputs would have written."""

import re
import shutil
from collections.abc import Sequence

import numpy as np

from megatron_lite.data.indexed import SUFFIXES, IndexedDataset, write_index
from megatron_lite.messages import counted, log
from megatron_lite.outputs import Inputs
from megatron_lite.tokenizer.record import write_record
from megatron_lite.tools.dataset_output import DatasetOutput, require_named, staging_folder
from megatron_lite.tools.merge_datasets.flags import MergeConfig
from megatron_lite.tools.merge_datasets.parts import (
    check_job_arrays,
    common_tokenizer_record,
    find_prefixes,
)

_STAGED_FILES = re.compile(r"merged\.(bin|idx|tokenizer)")
_COPY_BYTES = 2**22


def merge_parts(config: MergeConfig) -> None:
    """Check the input datasets, and write their concatenation under `--output-prefix`."""
    require_named(config.output_prefix)
    prefixes = find_prefixes(config.input)
    inputs = Inputs(
        paths=[f"{prefix}.bin" for prefix in prefixes],
        also_read=[prefix + suffix for prefix in prefixes for suffix in SUFFIXES],
    )
    output = DatasetOutput("merge-datasets", config.output_prefix, inputs, config.overwrite)
    output.check(work_is_quick=True)

    check_job_arrays(prefixes)
    parts = [IndexedDataset(prefix) for prefix in prefixes]
    for part in parts:
        part.check_documents()
    record = common_tokenizer_record(parts)
    lengths = np.concatenate([part.lengths for part in parts])
    boundaries = _document_boundaries(parts)

    with staging_folder(output.prefix, _STAGED_FILES) as folder:
        staged = folder / "merged"
        with open(f"{staged}.bin", "wb") as tokens_file:
            for part in parts:
                with part.bin_path.open("rb") as part_file:
                    shutil.copyfileobj(part_file, tokens_file, _COPY_BYTES)
        with open(f"{staged}.idx", "wb") as index_file:
            write_index(index_file, lengths, parts[0].dtype, boundaries)
        if record:
            write_record(staged, record)
        output.publish(staged)

    documents = counted(len(boundaries) - 1, "document")
    tokens = counted(sum(part.tokens for part in parts), "token")
    log.info("%s: %s, %s from %s", output.prefix, documents, tokens, counted(len(parts), "part"))
    log.info("train with --data-path %s", output.prefix)


def _document_boundaries(parts: Sequence[IndexedDataset]) -> np.ndarray:
    """The merged dataset's document boundaries, as sequence numbers that start with 0."""
    boundaries = [np.zeros(1, np.int64)]
    earlier_sequences = 0
    for part in parts:
        boundaries.append(part.documents[1:] + earlier_sequences)
        earlier_sequences += len(part.lengths)
    return np.concatenate(boundaries)
