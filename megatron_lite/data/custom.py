"""A recipe's own dataset: any object that gives sample number i, which is read in that order."""

import pickle
import random
import sys
import zlib
from collections.abc import Callable, Iterable, Mapping, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from megatron_lite.data.datasets import Datasets
from megatron_lite.data.sources import check_tokens
from megatron_lite.messages import UserError, require

_ENDLESS = sys.maxsize  # the period of a dataset that has no length
_FINGERPRINTED_SAMPLES = 4


def global_generators() -> dict[str, object]:
    """The states of Python's, torch's and NumPy's global random generators, by their names.

    They show whether a recipe draws from one of them, which no checkpoint could repeat.
    """
    states: dict[str, object] = {"Python's generator": random.getstate()}
    torch = sys.modules.get("torch")
    if torch is not None:
        states["torch's generator"] = torch.get_rng_state().tolist()
    states["NumPy's generator"] = pickle.dumps(np.random.get_state())
    return states


class CustomSamples:
    """One split of a recipe's dataset, which training reads as it reads `Samples`.

    A dataset that has a length starts again at its end. With `once`, the split has exactly that
    length, whatever `size` is.
    """

    def __init__(
        self, name: str, dataset: Any, size: int, once: bool, seq_length: int, vocab_size: int
    ) -> None:
        self.name = name
        self.once = once
        self._dataset = dataset
        self._sample_length = seq_length + 1
        self._vocab_size = vocab_size
        self.period = len(dataset) if isinstance(dataset, Sized) else _ENDLESS
        is_usable = hasattr(dataset, "__getitem__") and self.period > 0
        require(is_usable, f"the recipe's {name} dataset", dataset, "indexable and not empty")
        if once and self.period == _ENDLESS:
            raise UserError("--full-validation needs an end; give the recipe's dataset a __len__")
        self._size = self.period if once else size
        self.fingerprint = f"{self._repeatable_checksum():08x} {self.period}"

    def __len__(self) -> int:
        return self._size

    def read(self, positions: Iterable[int]) -> np.ndarray:
        """The samples at some positions, as int64 [len(positions), seq_length + 1]."""
        rows = [self._sample(int(position) % self.period) for position in positions]
        return np.array(rows, np.int64)

    def _sample(self, number: int) -> np.ndarray:
        """Fetch one sample from the recipe, and check its shape and its ids."""
        row = np.asarray(self._dataset[number])
        name = f"sample {number} of the recipe's {self.name} dataset"
        is_ids = row.shape == (self._sample_length,) and row.dtype.kind in "iu"
        require(is_ids, name, row, f"{self._sample_length} integers, one more than --seq-length")
        check_tokens(row, name, self._vocab_size)
        return row

    def _repeatable_checksum(self) -> int:
        """The CRC-32 of the first samples, which are read twice to refuse a random dataset."""
        generators = global_generators()
        checksum = zlib.crc32(self.read(range(_FINGERPRINTED_SAMPLES)).data)
        again = zlib.crc32(self.read(range(_FINGERPRINTED_SAMPLES)).data)
        if checksum != again or generators != global_generators():
            raise UserError(
                f"the recipe's {self.name} dataset uses a global generator or gives other samples "
                "each time, so ranks would differ; make a generator from `seed` and the sample's "
                "number"
            )
        return checksum


@dataclass(frozen=True)
class CustomDatasets(Datasets):
    """The splits of a recipe's dataset. A checkpoint keeps a fingerprint of them, and no plan."""

    splits: Mapping[str, Any]  # each is a `CustomSamples`

    def summary(self) -> list[str]:
        return [
            f"{name}: {len(split):,} samples from the recipe" for name, split in self.splits.items()
        ]

    def state(self, consumed: Mapping[str, int]) -> dict[str, Any]:
        return {"stretches": self.saved["stretches"], "custom": self.splits["train"].fingerprint}

    def identity(self) -> str:
        return " ".join(split.fingerprint for split in self.splits.values())


def open_custom_datasets(
    make: Callable[..., Any],
    samples: Mapping[str, int],
    full_validation: bool,
    saved: Mapping[str, Any] | None,
    seq_length: int,
    vocab_size: int,
    seed: int,
) -> Datasets:
    """Open each needed split with a recipe's function `make`, and check it against a checkpoint.

    `samples` holds the number of samples that each split must give. `make` may return None for a
    validation or test split that it does not have.
    """
    splits = {}
    for name, size in samples.items():
        once = full_validation and name == "valid"
        if not size and not once:
            continue
        dataset = make(name, seq_length, vocab_size, seed)
        if dataset is None and name != "train":
            continue
        splits[name] = CustomSamples(name, dataset, size, once, seq_length, vocab_size)
    if saved and "train" in splits and saved.get("custom") != splits["train"].fingerprint:
        raise UserError(
            "the recipe's dataset differs from the checkpoint's, so samples would repeat or be "
            "skipped; restore it with --seed and --seq-length, or give --finetune for a new run"
        )
    return CustomDatasets(splits, saved or {})
