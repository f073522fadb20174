"""Make the texts, conversations and evaluation tasks of from_text_to_chat.sh, with no download.

    python examples/chat_data.py FOLDER

The conversations teach one skill, which the texts do not hold: writing digits backwards.
"""

import json
import random
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from demo_corpus import documents

REQUESTS = ("Write {} backwards.", "Reverse {}", "What is {} in reverse order?")
DIGIT_STRINGS = 15_000
HELD_OUT_DIGIT_STRINGS = 200
CONVERSATIONS = 15_000
HELD_OUT_EVERY = 25  # one text in this many is kept for evaluation


def write_jsonl(path: Path, records: Iterable[Mapping[str, object]]) -> None:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def write_task(path: Path, records: Iterable[Mapping[str, object]], **options: object) -> None:
    """Write a task for lm-eval: its YAML file at `path`, and its records beside that."""
    data = path.with_suffix(".jsonl")
    write_jsonl(data, records)
    task = {
        "task": path.stem,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        **options,
    }
    # JSON is YAML too.
    path.write_text(json.dumps(task, indent=2, ensure_ascii=False), encoding="utf-8")


def write_pretraining_data(folder: Path, rng: random.Random) -> None:
    """Write the corpus, and a task that measures bits per byte on texts held out of it."""
    texts = [{"text": text} for text in dict.fromkeys(documents()) if text]
    rng.shuffle(texts)
    held_out = len(texts) // HELD_OUT_EVERY
    write_jsonl(folder / "corpus.jsonl", texts[held_out:])
    write_task(
        folder / "python_docs.yaml",
        texts[:held_out],
        output_type="loglikelihood_rolling",
        doc_to_text="",
        doc_to_target="text",
        metric_list=[
            {"metric": "bits_per_byte", "aggregation": "bits_per_byte", "higher_is_better": False}
        ],
    )


def draw_digits(rng: random.Random) -> str:
    """Draw three to six digits, as in "4 0 7"."""
    length = rng.randint(3, 6)
    return " ".join(rng.choices("0123456789", k=length))


def draw_exchange(digits: str, rng: random.Random) -> dict[str, str]:
    """Draw a request to reverse `digits`, and pair it with the right answer."""
    return {"prompt": rng.choice(REQUESTS).format(digits), "answer": digits[::-1]}


def draw_conversation(digit_strings: list[str], rng: random.Random) -> dict[str, object]:
    """Draw a conversation of one to three exchanges."""
    messages = []
    for digits in rng.sample(digit_strings, rng.randint(1, 3)):
        exchange = draw_exchange(digits, rng)
        messages.append({"role": "user", "content": exchange["prompt"]})
        messages.append({"role": "assistant", "content": exchange["answer"]})
    return {"messages": messages}


def write_chat_data(folder: Path, rng: random.Random) -> None:
    """Write the conversations, a task of requests held out of them, and three sample prompts."""
    digit_strings = [draw_digits(rng) for _ in range(DIGIT_STRINGS)]
    held_out = list(dict.fromkeys(digit_strings))[:HELD_OUT_DIGIT_STRINGS]
    # No conversation holds those digits, as a request or as an answer.
    barred = set(held_out) | {digits[::-1] for digits in held_out}
    taught = [digits for digits in digit_strings if digits not in barred]
    conversations = [draw_conversation(taught, rng) for _ in range(CONVERSATIONS)]
    write_jsonl(folder / "conversations.jsonl", conversations)

    exchanges = [draw_exchange(digits, rng) for digits in held_out]
    write_task(
        folder / "backwards.yaml",
        exchanges,
        output_type="generate_until",
        doc_to_text="prompt",
        doc_to_target="answer",
        generation_kwargs={"until": ["\n"], "max_gen_toks": 16},
        metric_list=[{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    )
    prompts = [exchange["prompt"] for exchange in exchanges[:3]]
    (folder / "turns.txt").write_text("\n".join(prompts) + "\n")


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    write_pretraining_data(folder, rng)
    write_chat_data(folder, rng)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
