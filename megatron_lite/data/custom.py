"""A recipe's own dataset: anything that gives sample number i. We read it in that order."""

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


def global_generators() -> dict[str, Any]:
    """Their states, to see if a recipe draws from them: no checkpoint could repeat that."""
    states = {"Python's generator": random.getstate()}
    if torch := sys.modules.get("torch"):
        states["torch's generator"] = torch.get_rng_state().tolist()
    return states | {"NumPy's generator": pickle.dumps(np.random.get_state())}


class CustomSamples:
    """One split, in place of `Samples`. A dataset that has a length starts again at its end."""

    def __init__(
        self, name: str, dataset: Any, size: int, once: bool, seq_length: int, vocab_size: int
    ) -> None:
        self.name, self.once, self._dataset = name, once, dataset
        self._length, self._vocab_size = seq_length + 1, vocab_size
        self.period = len(dataset) if isinstance(dataset, Sized) else sys.maxsize
        is_usable = hasattr(dataset, "__getitem__") and self.period > 0
        require(is_usable, f"the recipe's {name} dataset", dataset, "indexable and not empty")
        if once and self.period == sys.maxsize:
            raise UserError("--full-validation needs an end; give the recipe's dataset a __len__")
        self._size = self.period if once else size
        generators = global_generators()
        first, again = (zlib.crc32(self.read(range(4)).data) for _ in range(2))
        if first != again or generators != global_generators():
            raise UserError(
                f"the recipe's {name} dataset uses a global generator or gives other samples each "
                "time, so ranks would differ; make a generator from `seed` and the sample's number"
            )
        self.fingerprint = f"{first:08x} {self.period}"

    def __len__(self) -> int:
        return self._size

    def read(self, positions: Iterable[int]) -> np.ndarray:
        rows, length = [], self._length
        for number in (int(position) % self.period for position in positions):
            rows.append(row := np.asarray(self._dataset[number]))
            name = f"sample {number} of the recipe's {self.name} dataset"
            is_ids = row.shape == (length,) and row.dtype.kind in "iu"
            require(is_ids, name, row, f"{length} integers, one more than --seq-length")
            check_tokens(row, name, self._vocab_size)
        return np.array(rows, np.int64)


@dataclass(frozen=True)
class CustomDatasets(Datasets):
    splits: Mapping[str, Any]

    def summary(self) -> list[str]:
        return [f"{name}: {len(x):,} samples from the recipe" for name, x in self.splits.items()]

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
    splits = {}
    for name, size in samples.items():
        once = full_validation and name == "valid"
        dataset = make(name, seq_length, vocab_size, seed) if size or once else None
        if dataset is not None or (size and name == "train"):
            splits[name] = CustomSamples(name, dataset, size, once, seq_length, vocab_size)
    if saved and "train" in splits and saved.get("custom") != splits["train"].fingerprint:
        raise UserError(
            "the recipe's dataset differs from the checkpoint's, so samples would repeat or be "
            "skipped; restore it with --seed and --seq-length, or give --finetune for a new run"
        )
    return CustomDatasets(splits, saved or {})
