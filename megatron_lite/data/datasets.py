"""Opening a run's data: the three splits, and what a checkpoint must remember about them.

Every rank does this by itself, with no communication, and arrives at the same samples.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megatron_lite.config.data import SPLITS, DataConfig
from megatron_lite.data.cache import digest_of
from megatron_lite.data.paths import Selection, select
from megatron_lite.data.plan import Plan, Share, cut, difference, follow, weigh
from megatron_lite.data.samples import Samples
from megatron_lite.data.sources import IndexedSource, MockSource, Source
from megatron_lite.messages import UserError, log
from megatron_lite.tokenizer import Tokenizer

_STATE_VERSION = 1
_SOURCES_SHOWN = 8


@dataclass(frozen=True)
class Datasets:
    train: Samples | None
    valid: Samples | None
    test: Samples | None
    saved: Mapping[str, Any]  # kept for the splits that this run does not read

    def summary(self) -> list[str]:
        return [line for split in self._splits() for line in _describe(split)]

    def state(self, consumed: Mapping[str, int]) -> dict[str, Any]:
        """For a checkpoint, after so many samples of each split; `open_datasets` takes it back."""
        splits = {
            split.name: split.plan.state(split.blend.taken(consumed.get(split.name, 0)))
            for split in self._splits()
        }
        return {**self.saved, "version": _STATE_VERSION, **splits}

    def identity(self) -> str:
        """Equal on ranks that read the same samples, wherever their files lie."""
        plans = [
            replace(split.plan, sources=[replace(share, name="") for share in split.plan.sources])
            for split in self._splits()
        ]
        return digest_of([plans, {split.name: len(split) for split in self._splits()}])

    def _splits(self) -> list[Samples]:
        return [split for split in (self.train, self.valid, self.test) if split is not None]


def open_datasets(
    config: DataConfig,
    tokenizer: Tokenizer,
    *,
    seq_length: int,
    seed: int,
    samples: Mapping[str, int],
    saved: Mapping[str, Any] | None = None,
) -> Datasets:
    """Check the data and open each split that `samples` asks of, going on from a `saved` state."""
    saved = saved or {"version": _STATE_VERSION}
    if saved["version"] != _STATE_VERSION:
        raise UserError(
            f"the checkpoint's data state has version {saved['version']}, and this megatron_lite "
            f"reads version {_STATE_VERSION}; upgrade it"
        )
    if not 0 <= seed < 2**32:
        raise UserError(f"--seed {seed} cannot shuffle the data; give one from 0 to {2**32 - 1}")
    selections = {name: chosen for name, chosen in select(config).items() if samples.get(name)}
    prefixes = dict.fromkeys(prefix for each in selections.values() for prefix in each.prefixes)
    sources = {prefix: _open_source(prefix, config, tokenizer) for prefix in prefixes}

    plans = {}  # all of them first, so that a refusal does not wait for an index
    for name, selection in selections.items():
        shares = [cut(sources[p], selection.bounds, SPLITS.index(name)) for p in selection.prefixes]
        shares, too_small = weigh(
            shares, selection, samples[name], seq_length, config.mid_level_dataset_surplus
        )
        _report_empty(name, selection, shares, too_small)
        if shares:
            plan = Plan(seed, seq_length, selection.bounds, shares)
            plans[name] = _resume(name, saved[name], plan) if name in saved else plan

    splits: dict[str, Samples | None] = dict.fromkeys(SPLITS)
    by_name = {source.name: source for source in sources.values()}
    for name, plan in plans.items():
        size = max(samples[name], saved[name]["position"] if name in saved else 0)
        by_size = selections[name].weights is None and len(selections[name].prefixes) > 1
        held = sum((share.tokens - 1) // seq_length for share in plan.sources)
        if by_size and size > held:
            log.warning(
                "the %s blend holds %d samples and %d are needed, so it repeats", name, held, size
            )
        folders = _cache_folders(config, plan.sources[0])
        keep_small = config.data_cache_path is not None
        splits[name] = Samples(name, plan, size, by_name, tokenizer.vocab_size, folders, keep_small)
    return Datasets(**splits, saved=saved)


def _open_source(prefix: str, config: DataConfig, tokenizer: Tokenizer) -> Source:
    if config.mock_data:
        return MockSource(tokenizer.vocab_size, tokenizer.eod)
    return IndexedSource(prefix, tokenizer, config.mmap_bin_files)


def _report_empty(
    name: str, selection: Selection, usable: list[Share], too_small: list[Share]
) -> None:
    if usable and not too_small:
        return
    if too_small:
        share = too_small[0]
        more = f" (and {len(too_small) - 1} more like it)" if len(too_small) > 1 else ""
        amount = "too few tokens for one sample" if share.tokens else "no tokens"
        cause = f"{share.name}{more} has {amount} for it"
        remedy = "give more data" + (", or a larger share in --split" if selection.bounds else "")
    else:
        cause, remedy = f"{selection.flag} names no dataset", "give one there"
    if name == "train":
        fault = "lacks a source" if usable else "is empty"
        raise UserError(f"the train split {fault}: {cause}; {remedy}")
    if usable:
        log.warning("the %s split leaves a source out: %s; %s", name, cause, remedy)
    else:
        log.warning("the %s split is empty, so its evaluation is skipped: %s", name, cause)


def _resume(name: str, state: Mapping[str, Any], plan: Plan) -> Plan:
    saved = Plan.from_state(state)
    change = difference(saved, plan)
    if change is None:
        return follow(saved, plan)
    if name == "train":
        raise UserError(
            "the training data differs from the checkpoint's, so samples would repeat or be "
            f"skipped: {change}; restore it, or give --finetune to start a new run from these "
            "weights"
        )
    log.warning(
        "the %s data differs from the checkpoint's, so its loss may shift: %s", name, change
    )
    return plan


def _cache_folders(config: DataConfig, first: Share) -> list[Path]:
    """Where to keep indexes, best first."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    beside = None if config.mock_data else Path(first.name).parent / "index-cache"
    return [
        *filter(None, [config.data_cache_path or beside]),
        home / "megatron_lite" / "index-cache",
    ]


def _describe(split: Samples) -> list[str]:
    shares = split.plan.sources
    taken = split.blend.taken(len(split))
    epochs = [
        n * split.plan.seq_length / share.tokens for n, share in zip(taken, shares, strict=True)
    ]
    facts = [
        f"{share.name}, {share.tokens:,} tokens, {passes:,.{2 if passes >= 0.1 else 4}f} epochs"
        for share, passes in zip(shares, epochs, strict=True)
    ]
    head = f"{split.name}: {len(split):,} samples from"
    if len(shares) == 1:
        return [f"{head} {facts[0]}"]
    head += f" {len(shares):,} sources, {sum(share.tokens for share in shares):,} tokens"
    if len(shares) > _SOURCES_SHOWN:
        head += f"; the {_SOURCES_SHOWN} with the most epochs are"
    shown = sorted(sorted(range(len(shares)), key=lambda n: -epochs[n])[:_SOURCES_SHOWN])
    return [head, *(f"  {shares[n].weight:7.2%} {facts[n]}" for n in shown)]
