"""A Hugging Face dataset, streamed. Each of its files is a source, so jobs resume and share it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megatron_lite.flags.preprocess import CorpusConfig
from megatron_lite.messages import UserError, first_line
from megatron_lite.tokenizer.sources import import_extra


class HubSource:
    def __init__(self, dataset: Any, index: int, title: str, version: object) -> None:
        self._dataset, self._index = dataset, index
        self.name = f"{title}, file {index + 1} of {dataset.num_shards}"
        self.unit, self.position = "row", 0
        self.size: int | None = 1
        self.identity: str | None = f"{self.name} {version}"

    def records(self) -> Iterator[tuple[int, Any]]:
        with _explained(self.name, "run the job again to go on from this file"):
            yield from enumerate(self._dataset.shard(self._dataset.num_shards, self._index), 1)


def hub_sources(corpus: CorpusConfig) -> list[HubSource]:
    os.environ.setdefault("USE_TORCH", "0")  # else the library imports torch, to no use
    datasets = import_extra("datasets", "--hf-dataset")
    name = corpus.hf_dataset or ""
    with _explained(name, "check it, --hf-config and --hf-split, or give its files to --input"):
        dataset = datasets.load_dataset(
            name, corpus.hf_config, split=corpus.hf_split, streaming=True
        )
    changed = max((path.lstat().st_mtime_ns for path in Path(name).rglob("*")), default=None)
    version = corpus.hf_config, corpus.hf_split, dataset.info.download_size, changed
    return [HubSource(dataset, index, name, version) for index in range(dataset.num_shards)]


@contextmanager
def _explained(name: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the library passes on those of the network and of each format
        raise UserError(f"cannot read the dataset {name} ({first_line(error)}); {remedy}") from None
