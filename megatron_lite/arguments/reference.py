"""Generates docs/flags.md, the reference of `pretrain_gpt.py`'s flags, from their declarations."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import Field
from typing import Any

from megatron_lite.arguments.flag import declaration_of, flags_of, help_of, names_of, title_of
from megatron_lite.arguments.megatron_flags import FOREIGN_FLAGS
from megatron_lite.arguments.sections import TRAINING_SECTIONS

INTRODUCTION = """# Flags of `pretrain_gpt.py`

This page lists every training flag, as `python pretrain_gpt.py --help` does. `make docs` writes it
from the declarations in `megatron_lite/arguments/flags/`. The tools' flags have
[a page of their own](tool-flags.md).

- Each flag of Megatron-LM, from release 23.06 to Megatron-Core 0.21, either works, or is named in a
  notice as having [no effect](#no-effect), or is [refused](#refused) with the reason.
- When a flag is given twice, the last value wins. The exceptions are `--recipe`, whose files
  [combine](extending.md#combining-recipes), and `--freeze` and `--lr-scale`, which are refused.
- `--config FILE.toml` reads flags from a [config file](launching.md#config-files).
- An integer with no stated limit must be below 2^63. The same limits apply to values that come from
  a checkpoint or a Hugging Face model.
- A file of settings may be at most 16.8 MB, a vocabulary 268 MB, and a manifest 2.1 GB.
"""

LINE_LENGTH = 100
MOST_LISTED_CHOICES = 9  # the signals of --exit-signal would fill a page


def reference() -> str:
    """The Markdown text of docs/flags.md."""
    lines = [INTRODUCTION]
    for section in TRAINING_SECTIONS:
        lines += section_table(section)
    lines += _foreign_flag_lists("Refused", refused=True)
    lines += _foreign_flag_lists("No effect", refused=False)
    return "\n".join(lines)


def section_table(section: type, heading: str = "##") -> list[str]:
    """The lines of one section: a heading, and a table with a row for each flag."""
    rows = [(_flag_cell(item), _meaning(item)) for item in flags_of(section)]
    return [f"{heading} {title_of(section)}", "", *flag_table(rows)]


def flag_table(rows: Iterable[tuple[str, str]]) -> list[str]:
    """The lines of a Markdown table, from each flag's spellings and its meaning."""
    lines = ["| Flag | Meaning |", "|---|---|"]
    for spellings, meaning in rows:
        escaped = meaning.replace("|", "\\|").replace("<", "&lt;")
        lines.append(f"| {spellings} | {escaped} |")
    return [*lines, ""]


def _flag_cell(item: Field[Any]) -> str:
    """A flag's spellings and its choices, as a cell of a Markdown table."""
    cell = ", ".join(f"`{name}`" for name in names_of(item))
    choices = declaration_of(item).choices
    if choices and len(choices) <= MOST_LISTED_CHOICES:
        cell += f" ({', '.join(map(str, choices))})"
    return cell


def _meaning(item: Field[Any]) -> str:
    """A flag's help, followed by its upper limit if it has one."""
    text = help_of(item)
    limit = declaration_of(item).at_most
    if 1 < limit < math.inf:
        text += f"; at most {limit:,}"
    return text


def _foreign_flag_lists(title: str, refused: bool) -> list[str]:
    """The lines that list Megatron's refused flags, or its ignored ones, a paragraph a reason."""
    flags_by_reason = defaultdict(list)
    for name, entry in FOREIGN_FLAGS.items():
        if entry.refused != refused:
            continue
        text = f"`{name}`"
        if entry.off_values:
            text += f" (accepted with {', '.join(entry.off_values)})"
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
