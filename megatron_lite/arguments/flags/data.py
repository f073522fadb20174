"""The flags that say which data a run reads, and how it is split, packed and shuffled."""

import re
from dataclasses import dataclass
from itertools import accumulate

from megatron_lite.arguments.flag import dashed, flag, on_by_default
from megatron_lite.messages import UserError
from megatron_lite.storage import AnyPath
from megatron_lite.storage.blocks import CACHE_GB

SPLITS = ("train", "valid", "test")
DEFAULT_SPLIT = "969,30,1"
TOKEN_BITS = (8, 16, 32, 64)

# Each of these fields gives the data of all three splits.
_ALL_SPLITS_FIELDS = (
    "data_path",
    "data_args_path",
    "per_split_data_args_path",
    "data_dir",
    "mock_data",
)
_ONE_SPLIT_FIELDS = ("train_data_path", "valid_data_path", "test_data_path")

# Megatron takes every run of digits in --split for a share, so it would misread -1 and 1e3.
_SIGN_OR_EXPONENT = re.compile(r"(?<!\d)-[.\d]|\d[eE]\+?\d")


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """The data for training, validation and test."""

    data_path: tuple[str, ...] = flag(
        (),
        "the datasets that --split divides into training, validation and test: one PREFIX of .bin "
        "and .idx files, several, or a blend of WEIGHT PREFIX pairs",
    )
    data_args_path: AnyPath | None = flag(
        None, "a text file that holds the value of --data-path, for a long blend"
    )
    split: str | None = flag(
        None, f"each dataset's shares for training, validation and test (default {DEFAULT_SPLIT})"
    )
    train_data_path: tuple[str, ...] = flag((), "a dataset or blend to train on, with no --split")
    valid_data_path: tuple[str, ...] = flag(
        (), "a dataset or blend to validate on, with no --split"
    )
    test_data_path: tuple[str, ...] = flag((), "a dataset or blend to test on, with no --split")
    per_split_data_args_path: AnyPath | None = flag(
        None, 'a JSON file that gives a dataset or blend for "train", "valid" and "test"'
    )
    phase_data_path: tuple[str, ...] = flag(
        (),
        'a quoted blend, as in "0.7 web 0.3 code", for each step of --phase-transition-iterations; '
        "the run changes to it there, and does not exit",
    )
    data_dir: AnyPath | None = flag(
        None, "a folder with nanoGPT's train.bin and val.bin, or with shards named for those splits"
    )
    token_bits: int | None = flag(
        None,
        "bits of a token id in files that have no header; only nanoGPT's train.bin and val.bin, "
        "which have 16, do without it",
        choices=TOKEN_BITS,
    )
    allow_irregular_shards: bool = flag(
        False,
        "read token shards as one stream even if their names differ or their numbers have gaps",
    )
    allow_split_overlap: bool = flag(
        False, "allow validation or test data that the run also trains on"
    )
    allow_missing_eod: bool = flag(
        False,
        "allow training text that lacks the tokenizer's end-of-document token, though document "
        "masks then do nothing and the model may not learn to stop",
    )
    mock_data: bool = flag(False, "train on synthetic documents, whose token ids count upwards")
    sft: bool = flag(
        False,
        "supervised fine-tuning (SFT): also read datasets of conversations, with the loss on their "
        "answers only; it turns on --dataloader-inter-document-masking",
    )
    sft_packing: bool = on_by_default(
        "pack several conversations into one sample", instead="each gets a sample of its own"
    )
    sft_drop_long: bool = flag(
        False, "leave out conversations that are too long for --seq-length, even if over 5% are"
    )
    multiple_validation_sets: bool = flag(
        False, "report a separate validation loss for each dataset of the validation blend"
    )
    validation_set_names: tuple[str, ...] = flag(
        (), "names in the log for the datasets of --multiple-validation-sets; by default numbers"
    )
    full_validation: bool = flag(
        False, "validate on every validation sample once, in place of --eval-iters batches"
    )
    dataloader_type: str = flag(
        "single",
        "single reads the samples in their shuffled order; cyclic shuffles them once more, as "
        "Megatron would with the parallel layout that the run began with",
        choices=("single", "cyclic"),
    )
    data_sharding: bool = on_by_default(
        "shuffle each data-parallel rank's shard of the samples by itself, under "
        "--dataloader-type cyclic",
        instead="shuffle all samples together",
        names=("--no-data-sharding", "--disable-data-sharding"),
    )
    data_cache_path: AnyPath | None = flag(
        None,
        "folder to cache the sample order in, and the blocks of data that is in a store; by "
        "default index-cache, beside the first dataset, or for a store ~/.cache/megatron_lite",
    )
    data_cache_gb: float = flag(
        CACHE_GB,
        "the most gigabytes of each machine's disk that cache data from a store",
        above=0,
        at_most=10**6,
    )
    mid_level_dataset_surplus: float = flag(
        0.005,
        "build the sample order of each dataset in a weighted blend for this fraction more than "
        "its share",
        at_most=1000,
    )

    def __post_init__(self) -> None:
        if len(self.given) > 1:
            raise UserError(
                f"{' and '.join(self.given)} each say which data to read; give only one"
            )
        split_bounds(self.split or DEFAULT_SPLIT)  # refuses a malformed --split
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
        """The given flags that say which data to read.

        The flags for single splits go together, so only the first of them is listed.
        """
        names = [name for name in _ALL_SPLITS_FIELDS if getattr(self, name)]
        for name in _ONE_SPLIT_FIELDS:
            if getattr(self, name):
                names.append(name)
                break
        return [dashed(name) for name in names]


def split_bounds(text: str) -> list[float]:
    """Parse `--split` into the four fractions, from 0 to 1, that bound its three parts.

    "8,1,1" gives [0, 0.8, 0.9, 1]. The floating-point rounding is Megatron's.
    """
    try:
        shares = [float(number) for number in re.findall(r"[.0-9]+", text)]
    except ValueError:
        shares = []
    if _SIGN_OR_EXPONENT.search(text) or len(shares) > len(SPLITS) or not any(shares):
        raise UserError(
            f"--split {text} is not a split; give up to three plain numbers, not all 0, "
            "for training, validation and test, as in 949,50,1"
        )
    while len(shares) < len(SPLITS):
        shares.append(0.0)
    # From Python 3.12 on, `sum` compensates for rounding, and would give other bounds.
    total = shares[0] + shares[1] + shares[2]
    return [0.0, *accumulate(share / total for share in shares)]
