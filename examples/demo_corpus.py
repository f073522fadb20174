"""Make a small dataset with no download: Python's own documentation, and a vocabulary for it.

    python examples/demo_corpus.py FOLDER

writes FOLDER/python.jsonl, python_text_document.{bin,idx}, vocab.json and merges.txt.
"""

import ast
import json
import re
import subprocess
import sys
import sysconfig
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics

# The folders of the standard library whose docstrings are taken.
FOLDERS = (".", "asyncio", "email", "http", "logging", "multiprocessing", "unittest", "xml/*")
MERGES = 767  # with the 256 bytes and the end token, a vocabulary of at most 1,024
WORDS_LEARNED_FROM = 2000
SPACE = "\u0120"  # as GPT-2's files spell it

PREPROCESS = Path(__file__).resolve().parent.parent / "tools" / "preprocess_data.py"


def documents() -> Iterator[str]:
    """Yield the pages of `help()`, and then each library module's docstrings as one text."""
    yield from topics.values()
    library = Path(sysconfig.get_paths()["stdlib"])
    modules = []
    for folder in FOLDERS:
        modules.extend(library.glob(f"{folder}/*.py"))
    for module in sorted(modules):
        yield "\n\n".join(docstrings(module))


def docstrings(module: Path) -> Iterator[str]:
    """Yield the docstrings of a Python file, and of its classes and functions."""
    for node in ast.walk(ast.parse(module.read_bytes())):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            docstring = ast.get_docstring(node)
            if docstring:
                yield docstring


def learn_merges(text: str) -> list[tuple[str, str]]:
    """Learn byte-pair encoding (BPE) merges from the commonest words of `text`."""
    word_counts = Counter(re.findall(r" ?[A-Za-z]+| {2,}(?= )", text))
    # A word is held with a space around each of its tokens, so that a merge is a `str.replace`.
    words = {}
    for word, count in word_counts.most_common(WORDS_LEARNED_FROM):
        tokens = " ".join(word.replace(" ", SPACE))
        words[f" {tokens} "] = count

    merges = []
    for _ in range(MERGES):
        pair_counts: Counter[tuple[str, str]] = Counter()
        for word, count in words.items():
            for pair in pairwise(word.split()):
                pair_counts[pair] += count
        (left, right), _ = pair_counts.most_common(1)[0]
        merges.append((left, right))
        apart = f" {left} {right} "
        merged = f" {left}{right} "
        words = {word.replace(apart, merged): count for word, count in words.items()}
    return list(dict.fromkeys(merges))


def make_vocabulary(merges: list[tuple[str, str]]) -> dict[str, int]:
    """Number the tokens as GPT-2 does: the 256 bytes, then the merges, then the end token."""
    printable = [chr(byte) for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    # The other bytes are spelled as the characters from U+0100 on.
    stand_ins = [chr(256 + index) for index in range(256 - len(printable))]
    merged = [left + right for left, right in merges]
    tokens = dict.fromkeys([*printable, *stand_ins, *merged, "<|endoftext|>"])
    return {token: index for index, token in enumerate(tokens)}


def main(folder: Path) -> None:
    texts = [text for text in documents() if text]
    merges = learn_merges("".join(texts))
    files = {
        "python.jsonl": "".join(json.dumps({"text": text}) + "\n" for text in texts),
        "vocab.json": json.dumps(make_vocabulary(merges)),
        "merges.txt": "#version: 0.2\n" + "".join(f"{left} {right}\n" for left, right in merges),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(content, encoding="utf-8")
    command = [sys.executable, PREPROCESS, "--append-eod", "--workers", "1"]
    command += ["--input", folder / "python.jsonl", "--output-prefix", folder / "python"]
    command += ["--vocab-file", folder / "vocab.json", "--merge-file", folder / "merges.txt"]
    sys.exit(subprocess.run(command).returncode)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
