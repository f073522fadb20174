"""One HTML file about a run of from_text_to_chat.sh: its scores, curves and samples.

    python examples/chat_page.py FOLDER

writes FOLDER/report.html. Whatever a model or a user wrote is escaped, and the page runs no script.
"""

import base64
import json
import sys
from collections.abc import Iterable, Iterator
from html import escape
from pathlib import Path
from typing import Any

MODELS = {"base": "Pretrained", "chat": "Fine-tuned"}
SHOWN = 8
HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>From text to chat</title>
<style>
  body { font: 16px/1.5 system-ui, sans-serif; color: #1c2128; max-width: 56rem; margin: auto;
         padding: 1rem; }
  h2 { margin-top: 2rem; }
  table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
  th, td { text-align: left; vertical-align: top; padding: .35rem .6rem;
           border-bottom: 1px solid #d0d7de; }
  td, pre { white-space: pre-wrap; overflow-wrap: anywhere; }
  pre { background: #f3f5f7; padding: 1rem; }
  img { width: 100%; }
</style>
<h1>From text to chat</h1>"""


def table(head: list[str], rows: Iterable[list[str]]) -> str:
    def row(tag: str, cells: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>\n"

    return f"<table>\n{row('th', head)}{''.join(row('td', cells) for cells in rows)}</table>"


def scores(results: list[Any]) -> Iterator[list[str]]:
    for task, figures in results[0]["results"].items():
        for metric, is_higher in results[0]["higher_is_better"][task].items():
            values = (f"{each['results'][task][f'{metric},none']:.3f}" for each in results)
            yield [
                task,
                str(figures["sample_len"]),
                f"{metric} {'↑' if is_higher else '↓'}",
                *values,
            ]


def answers(results: list[Any]) -> Iterator[list[str]]:
    for samples in zip(*(each["samples"]["backwards"][:SHOWN] for each in results), strict=True):
        marked = (f"{'✓' if x['exact_match'] else '✗'} {x['filtered_resps'][0]}" for x in samples)
        yield [samples[0]["doc"]["prompt"], *marked]


def page(folder: Path) -> Iterator[str]:
    results = [json.loads((folder / f"{name}.json").read_bytes()) for name in MODELS]
    yield HEAD
    yield f"<p>The run in <code>{escape(str(folder.resolve()))}</code>.</p>\n<h2>Scores</h2>"
    yield table(["Task", "Documents", "Metric", *MODELS.values()], scores(results))
    yield "<h2>Answers to prompts that neither model saw</h2>"
    yield table(["Prompt", *MODELS.values()], answers(results))
    yield "<h2>What the pretrained model writes</h2>"
    yield f"<pre>{escape((folder / 'base.txt').read_text(errors='replace').strip())}</pre>"
    for name, title in ("base", "Pretraining"), ("chat", "Fine-tuning"):
        picture = base64.b64encode((folder / f"{name}.png").read_bytes()).decode()
        yield f"<h2>{title}</h2>"
        yield f'<img alt="{title}: its curves" src="data:image/png;base64,{picture}">'


if __name__ == "__main__":
    path = Path(sys.argv[1], "report.html")
    path.write_text("\n".join(page(path.parent)) + "\n", encoding="utf-8", errors="replace")
    print(f"wrote {path}")
