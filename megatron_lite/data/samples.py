"""One split's samples: the indexes that its plan calls for, and reading by position."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from megatron_lite.data.blend import Blend, OneSource, build_blend
from megatron_lite.data.cache import Build, Index, cached
from megatron_lite.data.order import Order, build_order, count_epochs, order_bytes
from megatron_lite.data.plan import Plan
from megatron_lite.data.sources import Conversations, Source, check_tokens
from megatron_lite.limits import making_room

# Below these an index builds in a fraction of a second, and is kept only on request.
_SMALL_ORDER_BYTES, _SMALL_BLEND = 1 << 25, 100_000
_MOCK_SAMPLES = 1 << 18  # made-up data repeats after these, so that no run waits for its order


class Samples:
    """Positions `plan.begins` to `plan.ends` of a split. Nothing changes, so threads may read."""

    def __init__(
        self,
        name: str,
        plan: Plan,
        sources: Mapping[str, Source],
        vocab_size: int,
        cache_path: Path | None,
    ) -> None:
        self.name, self.plan, self._vocab_size = name, plan, vocab_size
        self.once = plan.once
        self._sources = [sources[share.name] for share in plan.sources]
        self._folders, self._keep_small = _cache_folders(plan, cache_path), cache_path is not None
        self._period = _MOCK_SAMPLES if plan.kind == "mock" else sys.maxsize
        self._reach = plan.cycle.reach(plan.ends) if plan.cycle else plan.ends
        self._indexes: list[Index] = []
        self.blend = self._open_blend() if len(plan.sources) > 1 else OneSource()
        self.packs = {
            n: source.packs(share.first, share.last)
            for n, (source, share) in enumerate(zip(self._sources, plan.sources, strict=True))
            if isinstance(source, Conversations)
        }
        texts = [n for n in range(len(plan.sources)) if n not in self.packs]
        self._orders = dict(zip(texts, self._open_orders(texts), strict=True)) if texts else {}

    def __len__(self) -> int:
        return self.plan.ends

    def read(self, positions: Iterable[int]) -> np.ndarray:
        """The samples at some positions, as int64 [len(positions), seq_length + 1]."""
        positions = list(positions)
        rows = np.empty((len(positions), self.plan.seq_length + 1), np.int64)
        for row, position in zip(rows, positions, strict=True):
            for index in self._indexes:
                index.require_unchanged()
            source, pieces = self.locate(position)
            # Conversations are padded with their own tokens; one pad id would flood an expert.
            row[:] = np.resize(np.concatenate([source.read(*piece) for piece in pieces]), len(row))
            check_tokens(row, source.name, self._vocab_size)
        return rows

    def boundaries(self, positions: Iterable[int]) -> np.ndarray:
        """Where a sequence of the index begins, as bool [len(positions), seq_length + 1]."""
        rows = []
        for position in positions:
            rows.append(row := np.zeros(self.plan.seq_length + 2, bool))
            row[np.cumsum([count for _, _, count in self.locate(position)[1]])] = True
        return np.array(rows)[:, :-1]

    def answers(self, positions: Iterable[int]) -> np.ndarray:
        """The tokens of answers, as bool [len(positions), seq_length + 1]. Plain text has none."""
        rows = []
        for source, pieces in map(self.locate, positions):
            rows.append(row := np.zeros(self.plan.seq_length + 1, bool))
            if isinstance(source, Conversations):
                counted = np.concatenate([source.answers(number) for number, _, _ in pieces])
                row[: len(counted)] = counted
        return np.array(rows)

    def locate(self, position: int) -> tuple[Source, list[tuple[int, int, int]]]:
        """A sample's source, and (sequence, first token, count) for each of its parts."""
        if not self.plan.begins <= position < self.plan.ends:
            raise IndexError(f"{self.name} sample {position} of {self.plan.ends}")
        position = self.plan.cycle.sample_at(position) if self.plan.cycle else position
        number, taken = self.blend.locate(position - self.plan.begins)
        share = self.plan.sources[number]
        place = (share.used + taken) % self._period
        if number in self.packs:
            pieces = self.packs[number].pieces(place, self.plan.seed)
        else:
            pieces = self._orders[number].pieces(place, self.plan.seq_length)
        return self._sources[number], [(share.first + n, at, count) for n, at, count in pieces]

    def taken(self, position: int) -> list[int]:
        """The samples that each source has given in this phase, before a position."""
        return self.blend.taken(position - self.plan.begins)

    def _open_blend(self) -> Blend:
        weights = [share.weight for share in self.plan.sources]
        size = self._reach - self.plan.begins

        def build(progress: Callable[[float], None]) -> Blend:
            return build_blend(np.array(weights), size, progress)

        return Blend(*self._cached("blend", size > _SMALL_BLEND, [weights, size], 4 * size, build))

    def _open_orders(self, numbers: list[int]) -> list[Order]:
        plan, most, taken = self.plan, self._period, self.taken(self._reach)
        shares = [plan.sources[n] for n in numbers]
        epochs = [
            count_epochs(
                s.tokens, plan.seq_length, min(s.planned, most), min(s.used + taken[n], most)
            )
            for s, n in zip(shares, numbers, strict=True)
        ]
        sizes = [order_bytes(s.last - s.first, e) for s, e in zip(shares, epochs, strict=True)]

        def build(progress: Callable[[float], None]) -> Iterator[np.ndarray]:
            def report(part: float) -> None:
                progress((done + part * size) / total)

            done, total = 0, sum(sizes)
            for n, share, each, size in zip(numbers, shares, epochs, sizes, strict=True):
                lengths = self._sources[n].lengths[share.first : share.last]
                yield from build_order(lengths, each, plan.seed, report)
                done += size

        key = [plan.seed, [(s.fingerprint, s.first, s.last) for s in shares], epochs]
        arrays = self._cached("order", sum(sizes) > _SMALL_ORDER_BYTES, key, max(sizes), build)
        return [Order(*arrays[at : at + 3]) for at in range(0, len(arrays), 3)]

    def _cached(
        self, kind: str, is_large: bool, key: list[Any], needed: int, build: Build
    ) -> list[np.ndarray]:
        flags = "--train-iters or --train-samples" if self.name == "train" else "--eval-iters"
        what = f"the sample order of {len(self):,} {self.name} samples"

        def building(progress: Callable[[float], None]) -> Iterator[np.ndarray]:
            with making_room(what, needed, f"lower {flags}, or see --build-indexes-only"):
                yield from build(progress)

        folders = self._folders if is_large or self._keep_small else []
        self._indexes.append(cached(folders, f"the {self.name} {kind}", [kind, *key], building))
        return self._indexes[-1].arrays


def _cache_folders(plan: Plan, given: Path | None) -> list[Path]:
    """Where to keep indexes, best first."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    spare = home / "megatron_lite" / "index-cache"
    if not given and plan.kind == "mock":
        return [spare]
    beside = next(filter(Path.is_dir, Path(plan.sources[0].name).parents), Path())  # past a glob
    return [given or beside / "index-cache", spare]
