"""The flags that say which data a run reads."""

import re
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from megatron_lite.arguments.flag import flag
from megatron_lite.messages import UserError

SPLITS = ("train", "valid", "test")
DEFAULT_SPLIT = "969,30,1"
TOKEN_BITS = (8, 16, 32, 64)


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """Data."""

    data_path: tuple[str, ...] = flag(
        (), "the datasets that --split cuts: PREFIX, PREFIX PREFIX ..., or WEIGHT PREFIX ..."
    )
    data_args_path: Path | None = flag(None, "a text file that holds the words of --data-path")
    split: str | None = flag(
        None, f"each dataset's shares for training, validation and test (default {DEFAULT_SPLIT})"
    )
    train_data_path: tuple[str, ...] = flag((), "a dataset or blend to train on, all of it")
    valid_data_path: tuple[str, ...] = flag((), "a dataset or blend to validate on, all of it")
    test_data_path: tuple[str, ...] = flag((), "a dataset or blend to test on, all of it")
    per_split_data_args_path: Path | None = flag(
        None, 'a JSON file that gives a dataset or blend for "train", "valid" and "test"'
    )
    phase_data_path: tuple[str, ...] = flag(
        (), 'a quoted blend for each transition, as in "0.7 web 0.3 code"; the run then goes on'
    )
    data_dir: Path | None = flag(
        None, "a folder with nanoGPT's train.bin and val.bin, or with shards named for those splits"
    )
    token_bits: int | None = flag(
        None,
        "the width of the ids in files with no header; only train.bin and val.bin do without it",
        choices=TOKEN_BITS,
    )
    allow_irregular_shards: bool = flag(
        False, "read shards as one stream though their names differ or their numbers have gaps"
    )
    allow_split_overlap: bool = flag(False, "validate or test on data that the run also trains on")
    allow_missing_eod: bool = flag(
        False, "train on text that lacks the tokenizer's end-of-document token, where that matters"
    )
    mock_data: bool = flag(False, "train on made-up documents that count upwards")
    sft: bool = flag(
        False, "read conversations too, with the loss on their answers; no document sees another"
    )
    sft_packing: bool = flag(True, "give each conversation a sample of its own")
    sft_drop_long: bool = flag(
        False, "leave out conversations that are too long for --seq-length, even if over 5% are"
    )
    multiple_validation_sets: bool = flag(
        False, "give each dataset of the validation blend a loss of its own"
    )
    validation_set_names: tuple[str, ...] = flag((), "what the log calls them, in place of numbers")
    full_validation: bool = flag(
        False, "validate on every validation sample once, in place of --eval-iters batches"
    )
    dataloader_type: str = flag(
        "single",
        "cyclic shuffles the samples once more, as Megatron would on the run's first layout",
        choices=("single", "cyclic"),
    )
    data_sharding: bool = flag(True, "shuffle them all together, not each data rank's part")
    data_cache_path: Path | None = flag(
        None, "the folder for the sample order (default: index-cache beside the first dataset)"
    )
    mid_level_dataset_surplus: float = flag(
        0.005,
        "plan each source of a weighted blend for this much more than its share",
        at_most=1000,
    )

    def __post_init__(self) -> None:
        if len(self.given) > 1:
            raise UserError(
                f"{' and '.join(self.given)} each say which data to read; give only one"
            )
        split_bounds(self.split or DEFAULT_SPLIT)
        names = self.validation_set_names
        if len(set(names)) < len(names):
            raise UserError(
                f"--validation-set-names {' '.join(names)} has a name twice, so two losses would "
                "share a curve; give each dataset its own"
            )
        if self.phase_data_path and (self.data_dir or self.mock_data):
            raise UserError(f"--phase-data-path cannot follow {self.given[0]}; give --data-path")

    @property
    def given(self) -> list[str]:
        """The flags that say which data to read."""
        per_split = [f"{name}_data_path" for name in SPLITS if getattr(self, f"{name}_data_path")]
        whole = ["data_path", "data_args_path", "per_split_data_args_path", "data_dir", "mock_data"]
        names = [name for name in whole if getattr(self, name)] + per_split[:1]
        return [f"--{name.replace('_', '-')}" for name in names]


def split_bounds(text: str) -> list[float]:
    """The four fractions at which `--split` cuts a dataset, rounded as Megatron's are."""
    try:
        shares = [float(number) for number in re.findall(r"[.0-9]+", text)]
    except ValueError:
        shares = []
    has_a_sign = re.search(r"(?<!\d)-[.\d]|\d[eE]\+?\d", text)
    if has_a_sign or len(shares) > len(SPLITS) or not any(shares):
        raise UserError(
            f"--split {text} is not a split; give up to three plain numbers, not all 0, "
            "for training, validation and test, as in 949,50,1"
        )
    shares += [0.0] * (len(SPLITS) - len(shares))
    total = shares[0] + shares[1] + shares[2]  # `sum` rounds otherwise from Python 3.12 on
    return [0.0, *accumulate(share / total for share in shares)]
