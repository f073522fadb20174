"""Generates docs/flags.md, the reference of `pretrain_gpt.py`'s flags, from their declarations."""

import math
import textwrap
from collections import defaultdict
from dataclasses import Field
from typing import Any

from megatron_lite.arguments.flag import declaration_of, flags_of, help_of, names_of, title_of
from megatron_lite.arguments.megatron_flags import FOREIGN_FLAGS
from megatron_lite.arguments.sections import TRAINING_SECTIONS

INTRODUCTION = """# Flags of `pretrain_gpt.py`

`make docs` writes this page from the declarations in `megatron_lite/arguments/flags/`.

Each flag of Megatron-LM from 23.06 to Core 0.21 works, or is named in a notice as having
[no effect](#no-effect), or is [refused](#refused). When a flag is given twice, the last one wins,
but a second `--recipe`, `--freeze` or `--lr-scale` is refused.
`--config FILE.toml` reads flags from a file; see [launching](launching.md). A whole number with no
limit of its own is below 2^63. The same limits hold for what a checkpoint or a hub model gives. A
file of settings may have 16.8 MB, a vocabulary 268 MB, and a manifest 2.1 GB.
"""

LINE_LENGTH = 100
MOST_LISTED_CHOICES = 9  # the signals of --exit-signal would fill a page


def reference() -> str:
    """The Markdown text of docs/flags.md."""
    lines = [INTRODUCTION]
    for section in TRAINING_SECTIONS:
        lines += _section_table(section)
    lines += _foreign_flag_lists("Refused", refused=True)
    lines += _foreign_flag_lists("No effect", refused=False)
    return "\n".join(lines)


def _section_table(section: type) -> list[str]:
    """The lines of one section: a heading, and a table with a row for each flag."""
    rows = [f"| {_flag_cell(item)} | {_meaning_cell(item)} |" for item in flags_of(section)]
    return [f"## {title_of(section)}", "", "| Flag | Meaning |", "|---|---|", *rows, ""]


def _flag_cell(item: Field[Any]) -> str:
    """A flag's spellings and its choices, as a cell of a Markdown table."""
    cell = ", ".join(f"`{name}`" for name in names_of(item))
    choices = declaration_of(item).choices
    if choices and len(choices) <= MOST_LISTED_CHOICES:
        cell += f" ({', '.join(map(str, choices))})"
    return cell


def _meaning_cell(item: Field[Any]) -> str:
    """A flag's help and its upper limit, as a cell of a Markdown table."""
    cell = help_of(item).replace("|", "\\|").replace("<", "&lt;")
    limit = declaration_of(item).at_most
    if 1 < limit < math.inf:
        cell += f"; at most {limit:,}"
    return cell


def _foreign_flag_lists(title: str, refused: bool) -> list[str]:
    """The lines that list Megatron's refused flags, or its ignored ones, a paragraph a reason."""
    flags_by_reason = defaultdict(list)
    for name, entry in FOREIGN_FLAGS.items():
        if entry.refused != refused:
            continue
        text = f"`{name}`"
        if entry.off_values:
            text += f" (but for {', '.join(entry.off_values)})"
        flags_by_reason[entry.reason].append(text)

    lines = [f"## {title}", ""]
    for reason, flags in flags_by_reason.items():
        paragraph = textwrap.fill(
            f"**Because {reason}:** {', '.join(flags)}",
            LINE_LENGTH,
            break_on_hyphens=False,
            break_long_words=False,
        )
        lines += [paragraph, ""]
    return lines


if __name__ == "__main__":
    print(reference(), end="")
