"""The texts, conversations and tasks of from_text_to_chat.sh, with no download.

    python examples/chat_data.py FOLDER

The conversations teach one skill, which the texts do not hold: writing digits backwards.
"""

import json
import random
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from demo_corpus import documents

REQUESTS = "Write {} backwards.", "Reverse {}", "What is {} in reverse order?"
ROWS, HELD_OUT_ROWS, HELD_OUT_EVERY = 15_000, 200, 25


def exchange(digits: str, draw: random.Random) -> dict[str, str]:
    return {"prompt": draw.choice(REQUESTS).format(digits), "answer": digits[::-1]}


def conversations(rows: list[str], draw: random.Random) -> Iterable[dict[str, Any]]:
    """Of one to three exchanges."""
    for _ in range(ROWS):
        messages = []
        for digits in draw.sample(rows, draw.randint(1, 3)):
            turns = zip(("user", "assistant"), exchange(digits, draw).values(), strict=True)
            messages += [{"role": role, "content": text} for role, text in turns]
        yield {"messages": messages}


def write_lines(path: Path, records: Iterable[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def write_task(path: Path, records: Iterable[dict[str, Any]], **task: Any) -> None:
    """For lm-eval. JSON is YAML too."""
    write_lines(data := path.with_suffix(".jsonl"), records)
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
    task = {"task": path.stem, **source, "test_split": "test", **task}
    path.write_text(json.dumps(task, indent=2, ensure_ascii=False), encoding="utf-8")


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    draw, texts = random.Random(0), [{"text": text} for text in dict.fromkeys(documents()) if text]
    draw.shuffle(texts)
    held_out = len(texts) // HELD_OUT_EVERY
    write_lines(folder / "corpus.jsonl", texts[held_out:])
    write_task(
        folder / "python_docs.yaml", texts[:held_out], output_type="loglikelihood_rolling",
        doc_to_text="", doc_to_target="text",
        metric_list=[
            {"metric": "bits_per_byte", "aggregation": "bits_per_byte", "higher_is_better": False}
        ],
    )  # fmt: skip

    rows = [" ".join(draw.choices("0123456789", k=draw.randint(3, 6))) for _ in range(ROWS)]
    unseen = list(dict.fromkeys(rows))[:HELD_OUT_ROWS]
    # No conversation holds those digits, as a request or as an answer.
    barred = {*unseen, *(digits[::-1] for digits in unseen)}
    taught = [digits for digits in rows if digits not in barred]
    write_lines(folder / "conversations.jsonl", conversations(taught, draw))
    exchanges = [exchange(digits, draw) for digits in unseen]
    write_task(
        folder / "backwards.yaml", exchanges, output_type="generate_until", doc_to_text="prompt",
        doc_to_target="answer", generation_kwargs={"until": ["\n"], "max_gen_toks": 16},
        metric_list=[{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    )  # fmt: skip
    (folder / "turns.txt").write_text("".join(each["prompt"] + "\n" for each in exchanges[:3]))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
