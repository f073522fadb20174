"""Opening a run's data: the three splits, and what a checkpoint must remember about them.

Every rank does this by itself, with no communication, and arrives at the same samples.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megatron_lite.arguments.flags.data import SPLITS, DataConfig
from megatron_lite.data import checks
from megatron_lite.data.cache import digest_of
from megatron_lite.data.cyclic import Cycle
from megatron_lite.data.paths import Selection, number_of, options_of, select, split_of
from megatron_lite.data.plan import Plan, Share
from megatron_lite.data.resuming import resume_plan
from megatron_lite.data.samples import Samples
from megatron_lite.data.shares import megatrons_length, plan_shares, report_repeats, shares_of
from megatron_lite.data.sources import Conversations, FlatSource, ReadOptions, Source, open_source
from megatron_lite.data.summary import describe_split
from megatron_lite.data.validation_sets import require_names, saved_name, with_saved_numbers
from megatron_lite.messages import log
from megatron_lite.storage import for_each
from megatron_lite.storage.blocks import BlockCache
from megatron_lite.tokenizer import Tokenizer


@dataclass(frozen=True)
class Datasets:
    """The open splits of a run, with the state of its data in the checkpoint that it resumed."""

    splits: Mapping[str, Samples]  # only those that this run reads
    saved: Mapping[str, Any]  # by split, the stored plan of each phase
    trained: Sequence[Source] = ()  # the sources of the train split, in this phase and later ones

    @property
    def train(self) -> Samples | None:
        return self.splits.get("train")

    def summary(self) -> list[str]:
        """Lines for the log that say what each split reads, and for how many epochs."""
        lines = []
        for split in self.splits.values():
            lines += describe_split(split)
        return lines

    def state(self, consumed: Mapping[str, int]) -> dict[str, Any]:
        """What a checkpoint stores of the data, after `consumed` samples of each split.

        `open_datasets` takes it back as `saved`. Splits that this run does not read are kept.
        """
        state = dict(self.saved)
        for name, split in self.splits.items():
            plan = split.plan
            if not plan.once:
                taken = split.taken(consumed.get(split_of(name), 0))
                earlier = [phase for phase in state.get(name, []) if phase["begins"] < plan.begins]
                state[name] = [*earlier, plan.state(taken)]
            elif number_of(name) is not None:
                # A full validation always starts from its first sample. It is stored only so that
                # the set keeps its number.
                state[saved_name(name, is_full=True)] = [plan.state(split.taken(0))]
        return state

    def identity(self) -> str:
        """A digest that is equal on ranks that read the same samples, wherever their files lie."""
        nameless_plans = {}
        for name, split in self.splits.items():
            nameless_plans[name] = split.plan.renamed([""] * len(split.plan.sources))
        return digest_of(nameless_plans)


def open_datasets(
    config: DataConfig,
    tokenizer: Tokenizer,
    *,
    seq_length: int,
    seed: int,
    samples: Mapping[str, int],
    saved: Mapping[str, Any] | None = None,
    iteration: int = 0,
    at_transition: bool = False,
    phase: int = 0,
    micro_batch: int = 1,
    data_ranks: int = 1,
    train_end: int | None = None,
    has_same_names: bool = True,
    scored: Mapping[str, Any] | None = None,
) -> Datasets:
    """Check the data, and open each split that the run needs, going on from a checkpoint's state.

    Args:
        samples: How many samples each split is planned for, by "train", "valid" and "test".
        saved: What `Datasets.state` returned for the checkpoint, which is of step `iteration`.
        at_transition: Whether a new phase begins here. Only then may the training data differ from
            the checkpoint's.
        phase: The number of the current phase, from 0.
        micro_batch, data_ranks: The layout, on which only the cyclic order depends.
        train_end: The position at which training stops, which may be short of the planned samples.
        has_same_names: Whether --validation-set-names means what it meant in the saved run.
        scored: The state of a run that is only evaluated, whose data is read as that run read it.
    """
    saved = saved or {}
    options = options_of(config)
    selections = {
        name: selection
        for name, selection in select(config, phase).items()
        if samples.get(split_of(name)) or selection.once
    }
    # Later phases are checked too, so that a mistake in one is not found weeks into the run.
    later_numbers = range(phase + 1, len(config.phase_data_path) + 1)
    later_phases = [select(config, number) for number in later_numbers]
    later_train = [later["train"] for later in later_phases]

    known = fingerprints_in(scored or saved, *SPLITS)
    all_selections = [*selections.values(), *later_train]
    cache_folder = config.data_cache_path if isinstance(config.data_cache_path, Path) else None
    cache = BlockCache(cache_folder, config.data_cache_gb)
    sources = _open_sources(all_selections, options, tokenizer, seq_length, known, cache)
    _check_new_sources(config, sources, seq_length, known)

    trained: list[Source] = []
    if "train" in selections:
        train_phases = [selections["train"], *later_train]
        for selection in train_phases:
            trained += [sources[prefix] for prefix in selection.prefixes]
        if config.sft:
            history = _saved_plans(saved, "train")
            is_under_way = bool(history) and history[-1].options.sft and not at_transition
            checks.require_conversations(train_phases, sources, is_under_way)

    is_numbered_by_flags = config.phase_data_path and (config.data_path or config.data_args_path)
    if has_same_names and not is_numbered_by_flags:
        selections = with_saved_numbers(selections, sources, saved)
    if any(split_of(name) == "valid" for name in selections):
        for phase_selections in [selections, *later_phases]:
            require_names(config.validation_set_names, phase_selections)
    for selection in later_train:
        shares_of("train", selection, sources, seq_length)  # refuses a source with no samples
    if not config.allow_split_overlap:
        _check_overlap(selections, sources, trained, saved)

    planner = _Planner(
        config=config,
        seq_length=seq_length,
        seed=seed,
        saved=saved,
        iteration=iteration,
        at_transition=at_transition,
        micro_batch=micro_batch,
        data_ranks=data_ranks,
        train_end=train_end,
    )
    # Every split is planned before any is opened, so that a refusal does not wait for an index.
    plans = {}
    for name, selection in selections.items():
        shares = shares_of(name, selection, sources, seq_length)
        if shares:
            report_repeats(name, shares)
            plans[name] = planner.plan(name, selection, shares, samples.get(split_of(name), 0))

    sources_by_name = {source.name: source for source in sources.values()}
    splits = {
        name: Samples(name, plan, sources_by_name, tokenizer.vocab_size, config.data_cache_path)
        for name, plan in plans.items()
    }
    return Datasets(splits, saved, trained)


@dataclass(frozen=True)
class _Planner:
    """Makes each split's plan from the flags and the checkpoint. See `open_datasets` for fields."""

    config: DataConfig
    seq_length: int
    seed: int
    saved: Mapping[str, Any]
    iteration: int
    at_transition: bool
    micro_batch: int
    data_ranks: int
    train_end: int | None

    def plan(self, name: str, selection: Selection, shares: list[Share], samples: int) -> Plan:
        """The plan by which the split `name` gives `samples` samples from these shares."""
        history = [] if selection.once else _saved_plans(self.saved, name)
        position = history[-1].position if history else 0
        size = max(samples, position)
        is_new_phase = self.at_transition and name == "train"

        planned = size - position if is_new_phase else size  # a new phase plans only for itself
        shares = plan_shares(shares, selection, planned, self.config.mid_level_dataset_surplus)
        plan = Plan(
            seed=self.seed,
            seq_length=self.seq_length,
            bounds=selection.bounds,
            sources=shares,
            options=options_of(self.config),
            once=selection.once,
            cycle=self._cycle(selection, shares, size),
        )
        if history:
            plan = resume_plan(name, history, plan, self.iteration, is_new_phase)

        unread = sum(share.samples_in_epoch(self.seq_length) - share.used for share in plan.sources)
        if plan.once:
            ends = unread
        elif name == "train" and self.train_end:
            ends = max(self.train_end, position)
        else:
            ends = size
        needed = ends - plan.begins
        if selection.weights is None and len(shares) > 1 and needed > unread:
            message = "the %s blend holds %d samples and %d are needed, so it repeats"
            log.warning(message, name, max(unread, 0), needed)
        return replace(plan, ends=ends)

    def _cycle(self, selection: Selection, shares: list[Share], size: int) -> Cycle | None:
        """The second shuffle of --dataloader-type cyclic, or None if the split has none."""
        if self.config.dataloader_type != "cyclic" or selection.once:
            return None
        length = megatrons_length(shares, selection, size, self.seq_length)
        length = max(length, self.micro_batch * self.data_ranks)
        return Cycle(length, self.micro_batch, self.data_ranks, int(self.config.data_sharding))


def fingerprints_in(saved: Mapping[str, Any], *splits: str) -> set[str]:
    """The fingerprints of the sources that a checkpoint's run has read for these splits."""
    fingerprints: set[str] = set()
    for name in saved:
        if split_of(name) in splits:
            for plan in _saved_plans(saved, name):
                fingerprints.update(share.fingerprint for share in plan.sources)
    return fingerprints


def _saved_plans(saved: Mapping[str, Any], name: str) -> list[Plan]:
    """The plans that a checkpoint stores for a split, one for each phase so far."""
    return [Plan.from_state(phase) for phase in saved.get(name, [])]


def _open_sources(
    selections: Sequence[Selection],
    options: ReadOptions,
    tokenizer: Tokenizer,
    seq_length: int,
    known: Collection[str],
    cache: BlockCache,
) -> dict[str, Source]:
    """Open every dataset that the selections name, once. Returns the sources by prefix."""
    is_cut_by_prefix = {}
    for selection in selections:
        for prefix in selection.prefixes:
            is_cut_by_prefix[prefix] = bool(selection.bounds)

    def open_one(prefix: str) -> Source:
        is_cut = is_cut_by_prefix[prefix]
        return open_source(prefix, options, tokenizer, seq_length, is_cut, known, cache)

    prefixes = list(is_cut_by_prefix)
    return dict(zip(prefixes, for_each(open_one, prefixes), strict=True))


def _check_new_sources(
    config: DataConfig, sources: Mapping[str, Source], seq_length: int, known: Collection[str]
) -> None:
    """Refuse irregular shards and overlong conversations, unless their fingerprint is `known`."""
    for source in sources.values():
        if source.fingerprint in known:
            continue
        if isinstance(source, FlatSource) and not config.allow_irregular_shards:
            checks.require_one_series(source)
        if isinstance(source, Conversations) and not config.sft_drop_long:
            checks.require_room(source, seq_length)


def _check_overlap(
    selections: Mapping[str, Selection],
    sources: Mapping[str, Source],
    trained: Sequence[Source],
    saved: Mapping[str, Any],
) -> None:
    """Refuse held-out data that is trained on, unless the checkpoint's run had it so already."""
    trained_before = fingerprints_in(saved, "train")
    newly_trained = [source for source in trained if source.fingerprint not in trained_before]
    for name, selection in selections.items():
        if name == "train" or selection.bounds:  # --split keeps its parts apart
            continue
        held_out = [sources[prefix] for prefix in selection.prefixes]
        checks.require_held_out(name, held_out, newly_trained)
        if not selection.once:  # a checkpoint has no record of a full validation's data
            held_before = fingerprints_in(saved, split_of(name))
            newly_held = [source for source in held_out if source.fingerprint not in held_before]
            checks.require_held_out(name, newly_held, trained)
