"""Generates docs/tool-flags.md, the reference of the tools' flags, from their declarations."""

import argparse
import importlib
import inspect
import re
from collections import Counter
from typing import NamedTuple

from megatron_lite.arguments.flag import title_of
from megatron_lite.arguments.reference import flag_table, section_table
from megatron_lite.arguments.sections import TRAINING_SECTIONS

INTRODUCTION = """# Flags of the tools

This page lists the flags of each tool, as its `--help` does. `make docs` writes the page from
their declarations. Run a tool as a script in a checkout, or as its command once the package is
installed. All but `plot_run.py` and `torchrun.py` also read flags from a
[config file](launching.md#config-files), given as `--config FILE.toml`.
"""


class Tool(NamedTuple):
    """A tool's module in this package, its script in `tools/`, and the page that teaches it."""

    module: str
    script: str
    guide: str


TOOLS = (
    Tool("preprocess", "preprocess_data.py", "preprocessing.md"),
    Tool("train_tokenizer", "train_tokenizer.py", "preprocessing.md#training-a-tokenizer"),
    Tool("prepare_text", "prepare_text.py", "from-nanogpt.md#preparing-a-text"),
    Tool("merge_datasets", "merge_datasets.py", "preprocessing.md#long-jobs"),
    Tool("inspect_dataset", "inspect_dataset.py", "training-data.md#inspecting-a-dataset"),
    Tool("plan", "plan.py", "planning.md#choose-a-layout"),
    Tool("torchrun", "torchrun.py", "launching.md"),
    Tool("plot_run", "plot_run.py", "monitoring.md#comparing-runs"),
    Tool("generate", "generate.py", "inference.md"),
    Tool("evaluate", "evaluate.py", "evaluation.md"),
    Tool("average_checkpoints", "average_checkpoints.py", "checkpoints.md#averaging"),
    Tool("convert_checkpoint", "convert_checkpoint.py", "hugging-face.md#export"),
)


def reference() -> str:
    """The Markdown text of docs/tool-flags.md."""
    modules = {
        tool: importlib.import_module(f"megatron_lite.tools.{tool.module}") for tool in TOOLS
    }
    sections = {tool: getattr(module, "SECTIONS", []) for tool, module in modules.items()}
    uses = Counter(section for own in sections.values() for section in own)
    shared = [each for each, count in uses.items() if count > 1 and each not in TRAINING_SECTIONS]

    lines = [INTRODUCTION, *_contents()]
    for tool, module in modules.items():
        lines += [f"## {tool.script}", "", inspect.getdoc(module) or "", ""]
        lines += _links_to_common_flags(sections[tool], shared)
        for section in sections[tool]:
            if section not in (*shared, *TRAINING_SECTIONS):
                lines += section_table(section, heading="###")
        if hasattr(module, "make_parser"):
            lines += _argparse_table(module.make_parser())
    lines += ["## Flags that several tools share", ""]
    for section in shared:
        lines += section_table(section, heading="###")
    return "\n".join(lines)


def _contents() -> list[str]:
    """The lines of a table that gives each tool's script, installed command and guide."""
    lines = ["| Script | Installed command | Guide |", "|---|---|---|"]
    for tool in TOOLS:
        script = f"[`tools/{tool.script}`](#{_anchor(tool.script)})"
        command = "megatron-lite-" + tool.module.replace("_", "-")
        page = tool.guide.partition("#")[0]
        lines.append(f"| {script} | `{command}` | [{page}]({tool.guide}) |")
    return [*lines, ""]


def _links_to_common_flags(sections: list[type], shared: list[type]) -> list[str]:
    """The lines that link those of a tool's sections whose tables stand elsewhere."""
    if set(TRAINING_SECTIONS) <= set(sections):
        return ["The tool takes all [training flags](flags.md), and those below.", ""]
    links = []
    for section in sections:
        title = title_of(section)
        if section in shared:
            links.append(f"- [{title}](#{_anchor(title)})")
        elif section in TRAINING_SECTIONS:
            links.append(f"- [{title}](flags.md#{_anchor(title)})")
    if not links:
        return []
    return ["Besides the flags below, the tool takes these groups of flags:", "", *links, ""]


def _argparse_table(parser: argparse.ArgumentParser) -> list[str]:
    """The lines of the table of a tool that declares its flags to argparse directly."""
    rows = []
    for action in parser._actions:  # argparse has no public list of its arguments
        if action.dest == "help":
            continue
        names = action.option_strings or [str(action.metavar)]
        spellings = ", ".join(f"`{name}`" for name in names)
        if action.choices:
            spellings += f" ({', '.join(action.choices)})"
        rows.append((spellings, action.help or ""))
    return flag_table(rows)


def _anchor(heading: str) -> str:
    """The fragment by which a Markdown link reaches a heading."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


if __name__ == "__main__":
    print(reference(), end="")
