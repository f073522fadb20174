"""Finding a past step's samples from a checkpoint's data state, with none of the run's flags."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from megatron_lite.data.plan import Plan, follow
from megatron_lite.data.samples import Samples
from megatron_lite.data.sources import Source, open_source
from megatron_lite.messages import UserError
from megatron_lite.tokenizer import Tokenizer


def positions_of(state: Mapping[str, Any], iteration: int) -> range:
    """The training samples of the step that the log calls `iteration`."""
    if "custom" in state:
        raise UserError("that run read a recipe's dataset, which no tool opens; index it yourself")
    if not (earlier := [each for each in state["stretches"] if each[0] < iteration]):
        raise UserError(f"the checkpoint has no record of iteration {iteration}; give a later one")
    done, consumed, size = earlier[-1]
    if not size:
        raise UserError(f"the checkpoint's data ends at iteration {done}; give 1 to {done}")
    first = consumed + (iteration - 1 - done) * size
    return range(first, first + size)


def reopen(
    state: Mapping[str, Any],
    position: int,
    tokenizer: Tokenizer,
    moved: Sequence[str],
    cache_path: Path | None,
) -> Samples:
    """The phase that holds a position. Its files are among `moved`, or else where they were."""
    if not (phases := [old for old in state.get("train", []) if old["begins"] <= position]):
        raise UserError(f"the checkpoint has no record of sample {position}; give another step")
    plan = Plan.from_state(phases[-1])

    def opened(name: str) -> Source:
        return open_source(plan.kind, name, tokenizer, plan.seq_length, bool(plan.bounds))

    found = {source.fingerprint: source for source in map(opened, moved)}
    for share in plan.sources:
        try:
            source = found.get(share.fingerprint) or opened(share.name)
        except UserError as error:
            raise UserError(f"{error}. If it has moved, --data-path gives its place") from None
        if source.fingerprint != share.fingerprint:
            raise UserError(
                f"{share.name} holds other data than the run read; give --data-path a copy of that"
            )
        found[share.fingerprint] = source
    plan = follow(plan, [found[share.fingerprint].name for share in plan.sources])
    sources = {source.name: source for source in found.values()}
    return Samples("train", plan, sources, tokenizer.vocab_size, cache_path)
