"""Streaming the records of a Hugging Face dataset through the datasets library, file by file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_lite.data.corpus.records import Records
from megatron_lite.messages import UserError, first_line
from megatron_lite.tokenizer.extras import import_extra

if TYPE_CHECKING:
    from datasets import IterableDataset


class HubSource:
    """One file of a streamed Hugging Face dataset. See `CorpusSource` for its attributes."""

    def __init__(
        self, dataset: "IterableDataset", index: int, dataset_name: str, version: str
    ) -> None:
        self._dataset = dataset
        self._index = index
        self.name = f"{dataset_name}, file {index + 1} of {dataset.num_shards}"
        self.unit = "row"
        self.position = 0
        self.size: int | None = 1  # progress is counted in files
        self.identity: str | None = f"{self.name} {version}"

    def records(self) -> Records:
        """Yield each row of the file, with its number."""
        with _explaining_errors(self.name, "run the job again to go on from this file"):
            shard = self._dataset.shard(self._dataset.num_shards, self._index)
            yield from enumerate(shard, 1)


def hub_sources(name: str, config: str | None, split: str) -> list[HubSource]:
    """Open one split of a Hugging Face dataset for streaming, as a source for each of its files."""
    os.environ.setdefault("USE_TORCH", "0")  # or the library would import torch, to no use
    datasets = import_extra("datasets", "--hf-dataset")
    remedy = "check it, --hf-config and --hf-split, or give its files to --input"
    with _explaining_errors(name, remedy):
        dataset = datasets.load_dataset(name, config, split=split, streaming=True)
        if dataset.info.builder_name == "csv":  # whose reader takes "None" and "N/A" for no text
            dataset = datasets.load_dataset(
                name, config, split=split, streaming=True, keep_default_na=False, na_values=[""]
            )

    # The name may be that of a local folder, whose files can change between two starts of a job.
    local_files = Path(name).rglob("*")
    last_modified = max((path.lstat().st_mtime_ns for path in local_files), default=None)
    version = str((config, split, dataset.info.download_size, last_modified))
    return [HubSource(dataset, index, name, version) for index in range(dataset.num_shards)]


@contextmanager
def _explaining_errors(name: str, remedy: str) -> Iterator[None]:
    """Turn any exception from the datasets library into a `UserError` that gives `remedy`."""
    try:
        yield
    except Exception as error:  # the library passes on those of the network and of each format
        raise UserError(f"cannot read the dataset {name} ({first_line(error)}); {remedy}") from None
