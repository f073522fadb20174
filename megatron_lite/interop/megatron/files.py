"""The files of a Megatron-LM checkpoint, and the flags that they store. No torch here.

The `torch` format has one file for each model-parallel rank, with its flags and tensors. The
`torch_dist` format has the flags in `common.pt`, and an index in `.metadata` that says in which
byte range of which `.distcp` file each chunk of a tensor lies.
"""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron_lite.interop.megatron.pickles import Archive, unpickle
from megatron_lite.limits import BLOCK_BYTES, MANIFEST_BYTES, read_at_most
from megatron_lite.storage import AnyPath, Url

RANK_FILES = "mp_rank_*/model_optim_rng.pt"
COMMON = "common.pt"
METADATA = ".metadata"

ByteRange = Mapping[str, Any]  # a `relative_path`, an `offset` and a `length`


def rank_files(folder: AnyPath) -> list[AnyPath]:
    """The files of a checkpoint in the `torch` format, in the order of their ranks."""
    return sorted(folder.glob(RANK_FILES), key=lambda file: file.parent.name)


def common_state_file(folder: AnyPath) -> AnyPath:
    """The file that holds a checkpoint's flags, or from Core 0.19 the index that leads to them."""
    file = next(iter(rank_files(folder)), folder / COMMON)
    if file.exists():
        return file
    return folder / METADATA


def read_common_state(file: AnyPath) -> Any:
    """Read the dict with a checkpoint's `args` and `checkpoint_version`."""
    if file.name != METADATA:
        with file.open("rb", buffering=BLOCK_BYTES) as stream:
            return Archive(stream).content
    storage_data = read_metadata(file.parent)["storage_data"]
    ranges = {index.state["fqn"]: place.state for index, place in storage_data.items()}
    return Archive(read_range(file.parent, ranges["common_state/shard_0_1"])).content[0]


def read_metadata(folder: AnyPath) -> dict[str, Any]:
    """Read the index of a `torch_dist` checkpoint: its tensors, and where each chunk lies."""
    return unpickle(read_at_most(folder / METADATA, MANIFEST_BYTES)).state


def file_of_range(folder: AnyPath, byte_range: ByteRange) -> AnyPath:
    """The file in which a byte range lies. The index cannot lead out of the folder."""
    return folder / Path(byte_range["relative_path"]).name


def read_range(folder: AnyPath, byte_range: ByteRange) -> io.BytesIO:
    """Read a byte range of a `torch_dist` checkpoint, which is a complete file of `torch.save`."""
    path = file_of_range(folder, byte_range)
    if isinstance(path, Url):
        start = byte_range["offset"]
        return io.BytesIO(path.read_range(start, start + byte_range["length"]))
    with open(path, "rb") as file:
        file.seek(byte_range["offset"])
        return io.BytesIO(file.read(min(byte_range["length"], path.stat().st_size)))
