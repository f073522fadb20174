"""One split's samples: the indexes that its plan calls for, and reading by position.

A position goes through the blend to a source, through that source's order to pieces of its
sequences, and from those to tokens.
"""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from megatron_lite.data.blend import Blend, build_blend
from megatron_lite.data.cache import Build, Index, Progress, cached
from megatron_lite.data.order import Epochs, Order, Piece, build_order, count_epochs, order_bytes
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
        self.name, self.plan, self.once = name, plan, plan.once
        self._vocab_size, self._cache_path = vocab_size, cache_path
        self._sources = [sources[share.name] for share in plan.sources]
        self._period = _MOCK_SAMPLES if plan.options.kind == "mock" else sys.maxsize
        self._indexes: list[Index] = []
        reach = plan.cycle.reach(plan.ends) if plan.cycle else plan.ends
        self.blend = self._open_blend(reach - plan.begins) if len(plan.sources) > 1 else None
        # By the source's number: conversations have packs, and text has an order.
        self.packs = {
            n: source.packs(share.first, share.last)
            for n, (source, share) in enumerate(zip(self._sources, plan.sources, strict=True))
            if isinstance(source, Conversations)
        }
        self._orders = self._open_orders(self.taken(reach))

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

    def marks(self, positions: Iterable[int]) -> tuple[np.ndarray, np.ndarray]:
        """Which tokens of `read` begin a further sequence, and which belong to an answer."""
        positions = list(positions)
        boundaries, answers = np.zeros((2, len(positions), self.plan.seq_length + 2), bool)
        for row, position in enumerate(positions):
            source, pieces = self.locate(position)
            boundaries[row, np.cumsum([count for _, _, count in pieces])] = True
            if isinstance(source, Conversations):
                counted = np.concatenate([source.answers(number) for number, _, _ in pieces])
                answers[row, : len(counted)] = counted
        return boundaries[:, :-1], answers[:, :-1]

    def locate(self, position: int) -> tuple[Source, list[Piece]]:
        """A sample's source, and the pieces of it that make the sample."""
        plan = self.plan
        if not plan.begins <= position < plan.ends:
            raise IndexError(f"{self.name} sample {position} of {plan.ends}")
        position = (plan.cycle.sample_at(position) if plan.cycle else position) - plan.begins
        number, taken = self.blend.locate(position) if self.blend else (0, position)
        share = plan.sources[number]
        place = (share.used + taken) % self._period
        if number in self.packs:
            pieces = self.packs[number].pieces(place, plan.seed)
        else:
            pieces = self._orders[number].pieces(place, plan.seq_length)
        return self._sources[number], [(share.first + n, at, count) for n, at, count in pieces]

    def taken(self, position: int) -> list[int]:
        """The samples that each source has given in this phase, before a position."""
        position -= self.plan.begins
        return self.blend.taken(position) if self.blend else [position]

    def _open_blend(self, size: int) -> Blend:
        weights = [share.weight for share in self.plan.sources]
        build = partial(build_blend, np.array(weights), size)
        return Blend(*self._cached("blend", size > _SMALL_BLEND, [weights, size], 4 * size, build))

    def _open_orders(self, taken: list[int]) -> dict[int, Order]:
        """All in one index, since a blend may have a thousand sources."""
        plan = self.plan
        texts = {n: share for n, share in enumerate(plan.sources) if n not in self.packs}
        if not texts:
            return {}
        epochs: dict[int, Epochs] = {}
        for n, share in texts.items():
            planned, needed = (min(x, self._period) for x in (share.planned, share.used + taken[n]))
            epochs[n] = count_epochs(share.tokens, plan.seq_length, planned, needed)
        sizes = {n: order_bytes(share.last - share.first, epochs[n]) for n, share in texts.items()}
        total = sum(sizes.values())

        def build(progress: Progress) -> Iterator[np.ndarray]:
            def report(part: float) -> None:
                progress((done + part * sizes[n]) / total)

            done = 0
            for n, share in texts.items():
                lengths = self._sources[n].lengths[share.first : share.last]
                yield from build_order(lengths, epochs[n], plan.seed, report)
                done += sizes[n]

        contents = [(share.fingerprint, share.first, share.last) for share in texts.values()]
        key = [plan.seed, contents, list(epochs.values())]
        arrays = self._cached("order", total > _SMALL_ORDER_BYTES, key, max(sizes.values()), build)
        return {n: Order(*arrays[3 * at : 3 * at + 3]) for at, n in enumerate(texts)}

    def _cached(
        self, kind: str, is_large: bool, key: list[Any], memory: int, build: Build
    ) -> list[np.ndarray]:
        """The arrays of an index. `memory` is the bytes that building it takes."""
        flags = "--train-iters or --train-samples" if self.name == "train" else "--eval-iters"
        what = f"the sample order of {len(self):,} {self.name} samples"

        def build_if_it_fits(progress: Progress) -> Iterator[np.ndarray]:
            with making_room(what, memory, f"lower {flags}, or see --build-indexes-only"):
                yield from build(progress)

        given = self._cache_path
        folders = _cache_folders(self.plan, given) if is_large or given else []
        index = cached(folders, f"the {self.name} {kind}", [kind, *key], build_if_it_fits)
        self._indexes.append(index)
        return index.arrays


def _cache_folders(plan: Plan, given: Path | None) -> list[Path]:
    """Where to keep indexes, best first."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    spare = home / "megatron_lite" / "index-cache"
    if not given and plan.options.kind == "mock":
        return [spare]
    beside = next(filter(Path.is_dir, Path(plan.sources[0].name).parents), Path())  # past a glob
    return [given or beside / "index-cache", spare]
