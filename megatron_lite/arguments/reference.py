"""Writes docs/flags.md from the flags' declarations."""

import math
import textwrap
from collections import defaultdict

from megatron_lite.arguments.flag import flags_of, names_of
from megatron_lite.arguments.megatron_flags import FOREIGN_FLAGS
from megatron_lite.arguments.parser import help_of, title_of
from megatron_lite.arguments.sections import TRAINING_SECTIONS

INTRODUCTION = """# Flags of `pretrain_gpt.py`

`make docs` writes this page from the declarations in `megatron_lite/flags/`.

Each flag of Megatron-LM from 23.06 to August 2026 works, or is named in one notice as having
[no effect](#no-effect), or is [refused](#refused). When a flag is given twice, the last one wins,
but a second `--recipe`, `--freeze` or `--lr-scale` is refused.
`--config FILE.toml` reads flags from a file; see [launching](launching.md). A whole number with no
limit of its own is below 2^63. The same limits hold for what a checkpoint or a hub model gives. A
file of settings may have 16.8 MB, a vocabulary 268 MB, and a manifest 2.1 GB.
"""


def reference() -> str:
    lines = [INTRODUCTION]
    for section in TRAINING_SECTIONS:
        lines += [f"## {title_of(section)}", "", "| Flag | Meaning |", "|---|---|"]
        for item in flags_of(section):
            choices = item.metadata["flag"].choices or ()
            values = f" ({', '.join(map(str, choices))})" if 0 < len(choices) < 10 else ""
            names = ", ".join(f"`{name}`" for name in names_of(item))
            meaning = help_of(item).replace("|", "\\|").replace("<", "&lt;")
            most = item.metadata["flag"].at_most
            meaning += f"; at most {most:,}" if 1 < most < math.inf else ""
            lines.append(f"| {names}{values} | {meaning} |")
        lines.append("")
    for title, refused in (("Refused", True), ("No effect", False)):
        by_reason = defaultdict(list)
        for name, entry in FOREIGN_FLAGS.items():
            if entry.refused == refused:
                off = f" (but for {entry.off_values[0]})" if entry.off_values else ""
                by_reason[entry.reason].append(f"`{name}`{off}")
        lines += [f"## {title}", ""]
        for reason, entries in by_reason.items():
            text = f"**Because {reason}:** {', '.join(entries)}"
            lines += [textwrap.fill(text, 100, break_on_hyphens=False, break_long_words=False), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    print(reference(), end="")
