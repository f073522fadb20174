"""The flags of the tool that merges datasets."""

from dataclasses import dataclass

from megatron_lite.arguments.flag import REQUIRED, flag
from megatron_lite.arguments.flags.overwrite import OVERWRITE

# A flag of Megatron's merge_datasets.py, under the reason for which it is refused.
REFUSED_IN_MERGE = {"only text datasets are merged": "--multimodal"}


@dataclass(frozen=True, kw_only=True)
class MergeConfig:
    """The datasets to merge, and where to write the result."""

    input: tuple[str, ...] = flag(REQUIRED, "datasets, or folders of them, joined in this order")
    output_prefix: str = flag(REQUIRED, "write the merged dataset to PREFIX.bin and PREFIX.idx")
    overwrite: bool = flag(False, OVERWRITE)
