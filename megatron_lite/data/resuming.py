"""Going on from a checkpoint's plans: with the same data, or with a new blend in a new phase."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from megatron_lite.data.cyclic import Cycle
from megatron_lite.data.plan import Plan, Share
from megatron_lite.messages import UserError, log


def resume_plan(
    name: str, history: Sequence[Plan], new: Plan, iteration: int, is_new_phase: bool
) -> Plan:
    """Choose between a checkpoint's last plan for the split `name` and the flags' `new` plan.

    The stored plan goes on if the flags still give its data. Other training data is refused, unless
    a new phase begins at this `iteration`. Other validation or test data gets a warning.
    """
    saved = history[-1]
    change = _difference(saved, new)
    if change is None:
        if is_new_phase:
            log.warning("the blend is the same after the transition at iteration %d", iteration)
        return saved.renamed([share.name for share in new.sources])
    if is_new_phase:
        shares = _carry_over(history, new)
        return replace(new, iteration=iteration, begins=saved.position, sources=shares)
    if name == "train":
        remedy = "restore it, or give --finetune to start a new run from these weights"
        if new.cycle is None and saved.cycle is None:  # a cyclic order cannot have phases
            remedy += f", or add {iteration} to --phase-transition-iterations to begin a new blend"
        raise UserError(
            "the training data differs from the checkpoint's, so samples would repeat or be "
            f"skipped: {change}; {remedy}"
        )
    log.warning(
        "the %s data differs from the checkpoint's, so its loss may shift: %s", name, change
    )
    return new


def _carry_over(history: Sequence[Plan], new: Plan) -> list[Share]:
    """The shares of a new phase, with each source where the earlier phases left it."""
    last_read: dict[str, tuple[Plan, Share]] = {}
    for phase in history:
        for old in phase.sources:
            last_read[old.fingerprint] = (phase, old)

    shares = []
    for share in new.sources:
        if share.fingerprint not in last_read:
            shares.append(share)
            continue
        phase, old = last_read[share.fingerprint]
        # Compare this source alone. Its weight may change, and nothing else.
        before = replace(phase, sources=[replace(old, weight=share.weight)])
        change = _difference(before, replace(new, sources=[share]))
        if change is not None:
            raise UserError(
                f"{share.name} was read in an earlier phase, and cannot go on where it stopped: "
                f"{change}; restore that, or leave the dataset out"
            )
        shares.append(replace(share, planned=old.planned, used=old.used + old.taken))
    return shares


def _difference(saved: Plan, new: Plan) -> str | None:
    """Say in the user's terms why two plans give different samples, or return None."""
    if saved.seed != new.seed:
        return f"--seed is {new.seed}, and was {saved.seed}"
    if saved.seq_length != new.seq_length:
        return f"--seq-length is {new.seq_length}, and was {saved.seq_length}"
    if _loader_type(saved.cycle) != _loader_type(new.cycle):
        return (
            f"--dataloader-type is {_loader_type(new.cycle)}, and was {_loader_type(saved.cycle)}"
        )
    split_change = f"--split is {_percentages(new.bounds)}, and was {_percentages(saved.bounds)}"
    if (
        saved.bounds
        and new.bounds
        and not np.allclose(saved.bounds, new.bounds, rtol=0, atol=1e-12)
    ):
        return split_change
    change = _difference_in_datasets(saved.sources, new.sources)
    if change is not None:
        return change
    for old, share in zip(saved.sources, new.sources, strict=True):
        if (old.first, old.last) != (share.first, share.last):
            return split_change
        if old.tokens != share.tokens and saved.options.unpacked != new.options.unpacked:
            return f"--no-sft-packing was {'added' if new.options.unpacked else 'removed'}"
        if old.tokens != share.tokens:
            return f"{share.name} has {share.tokens:,} tokens, and had {old.tokens:,}"
        if not math.isclose(old.weight, share.weight, rel_tol=1e-12):
            return f"the weight of {share.name} is {share.weight:.12g}, and was {old.weight:.12g}"
    return None


def _difference_in_datasets(saved: Sequence[Share], new: Sequence[Share]) -> str | None:
    """Say which dataset was replaced, removed, added or moved in a blend, or return None."""
    before = {share.fingerprint: share for share in saved}
    after = {share.fingerprint: share for share in new}
    gone = [share for fingerprint, share in before.items() if fingerprint not in after]
    added = [share for fingerprint, share in after.items() if fingerprint not in before]
    if gone and added:
        return f"{added[0].name} holds other data than {gone[0].name} held"
    if gone:
        return f"{gone[0].name} is no longer given"
    if added:
        return f"{added[0].name} was added"
    if [share.fingerprint for share in saved] != [share.fingerprint for share in new]:
        return "the same datasets are listed in another order, or another number of times"
    return None


def _loader_type(cycle: Cycle | None) -> str:
    """The value of --dataloader-type that gives this cycle, for messages."""
    if cycle is None:
        return "single"
    if cycle.is_sharded:
        return "cyclic"
    return "cyclic with --no-data-sharding"


def _percentages(bounds: Sequence[float] | None) -> str:
    """The value of --split that gives these bounds, for messages."""
    if not bounds:
        return "not in use"
    return ",".join(f"{100 * fraction:.10g}%" for fraction in np.diff(bounds))
