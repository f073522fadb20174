"""Opening a run's data: the three splits, and what a checkpoint must remember about them.

Every rank does this by itself, with no communication, and arrives at the same samples.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from megatron_lite.arguments.flags.data import SPLITS, DataConfig
from megatron_lite.data import checks
from megatron_lite.data.cache import digest_of
from megatron_lite.data.cyclic import Cycle
from megatron_lite.data.paths import Selection, number_of, options_of, select, split_of
from megatron_lite.data.plan import (
    Plan,
    Share,
    carry_on,
    difference,
    megatrons_length,
    plan_shares,
    shares_of,
)
from megatron_lite.data.samples import Samples
from megatron_lite.data.sources import Conversations, FlatSource, Source, open_source
from megatron_lite.data.validation_sets import require_names, saved_name, with_saved_numbers
from megatron_lite.messages import UserError, log
from megatron_lite.tokenizer import Tokenizer

_SOURCES_SHOWN = 8


@dataclass(frozen=True)
class Datasets:
    splits: Mapping[str, Samples]  # those that this run reads
    saved: Mapping[str, Any]  # by split, a list of phases; what this run does not read is kept
    trained: Sequence[Source] = ()  # the sources of the train split, in this phase and later ones

    @property
    def train(self) -> Samples | None:
        return self.splits.get("train")

    def summary(self) -> list[str]:
        return [line for split in self.splits.values() for line in _describe(split)]

    def state(self, consumed: Mapping[str, int]) -> dict[str, Any]:
        """For a checkpoint, after so many samples of each split; `open_datasets` takes it back."""
        state = dict(self.saved)
        for name, split in self.splits.items():
            if not split.plan.once:  # a full validation always starts from its first sample
                taken = split.taken(consumed.get(split_of(name), 0))
                earlier = [old for old in state.get(name, []) if old["begins"] < split.plan.begins]
                state[name] = [*earlier, split.plan.state(taken)]
            elif number_of(name) is not None:  # only so that the set keeps its number
                state[saved_name(name, is_full=True)] = [split.plan.state(split.taken(0))]
        return state

    def identity(self) -> str:
        """Equal on ranks that read the same samples, wherever their files lie."""
        plans = {name: split.plan for name, split in self.splits.items()}
        return digest_of({name: p.renamed([""] * len(p.sources)) for name, p in plans.items()})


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
    """Check the data and open each split that `samples` asks of, going on from a `saved` state.

    Only `at_transition` may the training data differ from that which was saved at `iteration`.
    Training stops at `train_end`, which may be short of the samples that its order is planned for.
    With `has_same_names`, --validation-set-names means what it meant in the saved run.
    `scored` is the state of a run that is only evaluated, whose data is read as that run read it.
    """
    saved, options = saved or {}, options_of(config)
    selections = {
        name: chosen
        for name, chosen in select(config, phase).items()
        if samples.get(split_of(name)) or chosen.once
    }
    # A mistake in a later phase's data is found now, and not weeks into the run.
    later_phases = [select(config, n + 1) for n in range(phase, len(config.phase_data_path))]
    later = [each["train"] for each in later_phases]
    users = {p: each for each in [*selections.values(), *later] for p in each.prefixes}
    known = fingerprints_in(scored or saved, *SPLITS)
    sources = {
        prefix: open_source(prefix, options, tokenizer, seq_length, bool(each.bounds), known)
        for prefix, each in users.items()
    }
    for source in sources.values():
        is_new = source.fingerprint not in known
        if is_new and isinstance(source, FlatSource) and not config.allow_irregular_shards:
            checks.require_one_series(source)
        if is_new and isinstance(source, Conversations) and not config.sft_drop_long:
            checks.require_room(source, seq_length)
    if config.sft and "train" in selections:
        history = list(map(Plan.from_state, saved.get("train", [])))
        goes_on = bool(history) and history[-1].options.sft and not at_transition
        _require_conversations([selections["train"], *later], sources, goes_on)
    is_numbered_by_flags = config.phase_data_path and (config.data_path or config.data_args_path)
    if has_same_names and not is_numbered_by_flags:
        selections = with_saved_numbers(selections, sources, saved)
    if any(split_of(name) == "valid" for name in selections):
        for each in [selections, *later_phases]:
            require_names(config.validation_set_names, each)
    for selection in later:
        shares_of("train", selection, sources, seq_length)
    trained: list[Source] = []
    if "train" in selections:
        trained = [sources[p] for each in [selections["train"], *later] for p in each.prefixes]
    if not config.allow_split_overlap:
        _check_overlap(selections, sources, trained, saved)

    plans = {}  # all of them first, so that a refusal does not wait for an index
    for name, selection in selections.items():
        shares = shares_of(name, selection, sources, seq_length)
        if not shares:
            continue
        _report_repeats(name, shares)
        history = [] if selection.once else list(map(Plan.from_state, saved.get(name, [])))
        position = history[-1].position if history else 0
        size = max(samples.get(split_of(name), 0), position)
        may_change = at_transition and name == "train"
        asked = size - position if may_change else size  # a new phase plans only for itself
        shares = plan_shares(shares, selection, asked, config.mid_level_dataset_surplus)
        plan = Plan(seed, seq_length, selection.bounds, shares, options, selection.once)
        if config.dataloader_type == "cyclic" and not plan.once:
            length = megatrons_length(shares, selection, size, seq_length)
            length = max(length, micro_batch * data_ranks)
            cycle = Cycle(length, micro_batch, data_ranks, int(config.data_sharding))
            plan = replace(plan, cycle=cycle)
        if history:
            plan = _resume(name, history, plan, iteration, may_change)
        held = sum((share.tokens - 1) // seq_length - share.used for share in plan.sources)
        if plan.once:
            size = held
        elif name == "train" and train_end:
            size = max(train_end, position)
        if selection.weights is None and len(shares) > 1 and size - plan.begins > held:
            message = "the %s blend holds %d samples and %d are needed, so it repeats"
            log.warning(message, name, max(held, 0), size - plan.begins)
        plans[name] = replace(plan, ends=size)

    by_name = {source.name: source for source in sources.values()}
    splits = {
        name: Samples(name, plan, by_name, tokenizer.vocab_size, config.data_cache_path)
        for name, plan in plans.items()
    }
    return Datasets(splits, saved, trained)


def fingerprints_in(saved: Mapping[str, Any], *splits: str) -> set[str]:
    """The fingerprints of the sources that a checkpoint's run has read for these splits."""
    fingerprints: set[str] = set()
    for name, phases in saved.items():
        if split_of(name) in splits:
            for phase in phases:
                fingerprints.update(share.fingerprint for share in Plan.from_state(phase).sources)
    return fingerprints


def _require_conversations(
    phases: Sequence[Selection], sources: Mapping[str, Source], goes_on: bool
) -> None:
    """Refuse --sft with a phase of plain text alone, unless that only leads up to conversations.

    `goes_on` says that the first of these phases is under way already.
    """
    holds = [
        any(isinstance(sources[prefix], Conversations) for prefix in phase.prefixes)
        for phase in phases
    ]
    first = holds.index(True) if any(holds) else int(goes_on)
    for phase, has_conversations in zip(phases[first:], holds[first:], strict=True):
        if phase.prefixes and not has_conversations:
            raise UserError(
                f"--sft is given, but the data is plain text in {phase.flag}, so every token would "
                "count; remove --sft, or add conversations from tools/preprocess_data.py --sft"
            )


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


def _report_repeats(name: str, shares: list[Share]) -> None:
    firsts: dict[str, Share] = {}
    for share in shares:
        first = firsts.setdefault(share.fingerprint, share)
        if first is not share:
            alias = f" (also as {share.name})" if share.name != first.name else ""
            log.warning(
                f"the {name} blend lists {first.name} twice{alias}, so the same samples will come "
                "twice, close together; list it once, with the sum of the weights"
            )
            return


def _resume(name: str, history: list[Plan], plan: Plan, iteration: int, may_change: bool) -> Plan:
    """The saved plan if the flags still give its data; else a new phase, or a refusal."""
    change = difference(history[-1], plan)
    if change is None:
        if may_change:
            log.warning("the blend is the same after the transition at iteration %d", iteration)
        return history[-1].renamed([share.name for share in plan.sources])
    if may_change:
        return carry_on(history, replace(plan, iteration=iteration))
    if name == "train":
        phase = f", or add {iteration} to --phase-transition-iterations to begin a new blend"
        raise UserError(
            "the training data differs from the checkpoint's, so samples would repeat or be "
            f"skipped: {change}; restore it, or give --finetune to start a new run from these "
            f"weights{phase * (not plan.cycle and not history[-1].cycle)}"
        )
    log.warning(
        "the %s data differs from the checkpoint's, so its loss may shift: %s", name, change
    )
    return plan


def _describe(split: Samples) -> list[str]:
    plan, shares = split.plan, split.plan.sources
    read = [share.used + n for n, share in zip(split.taken(len(split)), shares, strict=True)]
    epochs = [n * plan.seq_length / share.tokens for n, share in zip(read, shares, strict=True)]
    amounts = [f"{share.tokens:,} tokens" for share in shares]
    for n, packs in split.packs.items():
        epochs[n] = read[n] / packs.count
        held = f"{packs.conversations:,} conversations"
        amounts[n] = f"{held} in {packs.count:,} samples, {packs.fill:.1%} full"
    lines = [
        f"{share.name}, {amount}, {passes:,.{2 if passes >= 0.1 else 4}f} epochs"
        for share, amount, passes in zip(shares, amounts, epochs, strict=True)
    ]
    phase = f", in the phase after iteration {plan.iteration}" if plan.iteration else ""
    head = f"{split.name}{phase}: {len(split) - plan.begins:,} samples from"
    if len(shares) == 1:
        return [f"{head} {lines[0]}"]
    head += f" {len(shares):,} sources, {sum(share.tokens for share in shares):,} tokens"
    if len(shares) > _SOURCES_SHOWN:
        head += f"; the {_SOURCES_SHOWN} with the most epochs are"
    shown = sorted(sorted(range(len(shares)), key=lambda n: -epochs[n])[:_SOURCES_SHOWN])
    return [head, *(f"  {shares[n].weight:7.2%} {lines[n]}" for n in shown)]
