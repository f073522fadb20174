"""Write one HTML page about a run of from_text_to_chat.sh: its scores, curves and samples.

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

# By the name that each model's files bear.
MODELS = {"base": "Pretrained", "chat": "Fine-tuned"}
STAGES = {"base": "Pretraining", "chat": "Fine-tuning"}
SHOWN_ANSWERS = 8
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

Evaluation = dict[str, Any]  # lm-eval's results for one model


def table_row(tag: str, cells: list[str]) -> str:
    content = "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells)
    return f"<tr>{content}</tr>\n"


def table(headings: list[str], rows: Iterable[list[str]]) -> str:
    body = "".join(table_row("td", cells) for cells in rows)
    return f"<table>\n{table_row('th', headings)}{body}</table>"


def score_rows(evaluations: list[Evaluation]) -> Iterator[list[str]]:
    """Yield a table row for each metric of each task, with every model's score."""
    first = evaluations[0]
    for task, figures in first["results"].items():
        for metric, is_higher_better in first["higher_is_better"][task].items():
            arrow = "↑" if is_higher_better else "↓"
            row = [task, str(figures["sample_len"]), f"{metric} {arrow}"]
            for evaluation in evaluations:
                score = evaluation["results"][task][f"{metric},none"]
                row.append(f"{score:.3f}")
            yield row


def answer_rows(evaluations: list[Evaluation]) -> Iterator[list[str]]:
    """Yield a table row for each of the first prompts, with every model's answer to it."""
    by_model = [evaluation["samples"]["backwards"][:SHOWN_ANSWERS] for evaluation in evaluations]
    for samples in zip(*by_model, strict=True):
        row = [samples[0]["doc"]["prompt"]]
        for sample in samples:
            mark = "✓" if sample["exact_match"] else "✗"
            row.append(f"{mark} {sample['filtered_resps'][0]}")
        yield row


def page(folder: Path) -> Iterator[str]:
    """Yield the HTML of the page about the run in `folder`, part by part."""
    evaluations = [json.loads((folder / f"{name}.json").read_bytes()) for name in MODELS]
    yield HEAD
    yield f"<p>The run in <code>{escape(str(folder.resolve()))}</code>.</p>"

    yield "<h2>Scores</h2>"
    yield table(["Task", "Documents", "Metric", *MODELS.values()], score_rows(evaluations))

    yield "<h2>Answers to prompts that neither model saw</h2>"
    yield table(["Prompt", *MODELS.values()], answer_rows(evaluations))

    yield "<h2>What the pretrained model writes</h2>"
    text = (folder / "base.txt").read_text(errors="replace")
    yield f"<pre>{escape(text.strip())}</pre>"

    for name, title in STAGES.items():
        picture = base64.b64encode((folder / f"{name}.png").read_bytes()).decode()
        yield f"<h2>{title}</h2>"
        yield f'<img alt="{title}: its curves" src="data:image/png;base64,{picture}">'


def main(folder: Path) -> None:
    path = folder / "report.html"
    path.write_text("\n".join(page(folder)) + "\n", encoding="utf-8", errors="replace")
    print(f"wrote {path}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
