"""The lines of the log that say what a split reads: its sources, their sizes and their epochs."""

from typing import NamedTuple

from megatron_lite.data.samples import Samples
from megatron_lite.messages import counted

_SOURCES_SHOWN = 8


class _Usage(NamedTuple):
    """How much one source holds, and how often a run will have read it by its end."""

    name: str
    amount: str
    epochs: float

    def __str__(self) -> str:
        decimals = 2 if self.epochs >= 0.1 else 4
        return f"{self.name}, {self.amount}, {self.epochs:,.{decimals}f} epochs"


def describe_split(split: Samples) -> list[str]:
    """Describe a split in one line, or a blend in a heading and a line for each main source."""
    plan = split.plan
    usages = _usages(split)
    heading = split.name
    if plan.iteration:
        heading += f", in the phase after iteration {plan.iteration}"
    heading += f": {counted(len(split) - plan.begins, 'sample')} from"
    if len(usages) == 1:
        return [f"{heading} {usages[0]}"]

    tokens = sum(share.tokens for share in plan.sources)
    heading += f" {len(usages):,} sources, {tokens:,} tokens"
    if len(usages) > _SOURCES_SHOWN:
        heading += f"; the {_SOURCES_SHOWN} with the most epochs are"
    most_read_first = sorted(range(len(usages)), key=lambda number: -usages[number].epochs)
    lines = [heading]
    for number in sorted(most_read_first[:_SOURCES_SHOWN]):
        lines.append(f"  {plan.sources[number].weight:7.2%} {usages[number]}")
    return lines


def _usages(split: Samples) -> list[_Usage]:
    """The size of each of a split's sources, and its epochs over this phase and earlier ones."""
    plan = split.plan
    taken = split.taken(len(split))
    usages = []
    for number, share in enumerate(plan.sources):
        samples_read = share.used + taken[number]
        if number in split.packs:
            packs = split.packs[number]
            amount = (
                f"{counted(packs.conversations, 'conversation')} in "
                f"{counted(packs.count, 'sample')}, {packs.fill:.1%} full"
            )
            epochs = samples_read / packs.count
        else:
            amount = f"{share.tokens:,} tokens"
            epochs = samples_read * plan.seq_length / share.tokens
        usages.append(_Usage(share.name, amount, epochs))
    return usages
