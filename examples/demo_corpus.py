"""Make a small dataset with no download: Python's own documentation, and a vocabulary for it.

    python examples/demo_corpus.py FOLDER

writes FOLDER/python_text_document.{bin,idx}, vocab.json and merges.txt.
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

MERGES, WORDS_LEARNED_FROM = 767, 2000


def documents() -> Iterator[str]:
    """The pages of `help()`, and each library module's docstrings."""
    yield from topics.values()
    library = Path(sysconfig.get_paths()["stdlib"])
    packages = ["asyncio", "email", "http", "logging", "multiprocessing", "unittest", "xml/*"]
    for path in sorted(p for folder in [".", *packages] for p in library.glob(f"{folder}/*.py")):
        nodes = ast.walk(ast.parse(path.read_bytes()))
        kinds = ast.Module, ast.ClassDef, ast.FunctionDef
        docstrings = [ast.get_docstring(node) for node in nodes if isinstance(node, kinds)]
        yield "\n\n".join(filter(None, docstrings))


def learn_merges(text: str) -> list[tuple[str, str]]:
    """Byte-pair encoding of the commonest words. GPT-2's files spell a space as U+0120."""
    common = Counter(re.findall(r" ?[A-Za-z]+| {2,}(?= )", text)).most_common(WORDS_LEARNED_FROM)
    words = {
        " ".join(word.replace(" ", "\u0120")).center(2 * len(word) + 1): n for word, n in common
    }
    merges = []
    for _ in range(MERGES):
        pairs: Counter[tuple[str, str]] = Counter()
        for word, count in words.items():
            for pair in pairwise(word.split()):
                pairs[pair] += count
        left, right = max(pairs, key=pairs.__getitem__)
        merges.append((left, right))
        words = {
            word.replace(f" {left} {right} ", f" {left}{right} "): n for word, n in words.items()
        }
    return list(dict.fromkeys(merges))


def main(folder: Path) -> None:
    texts = [text for text in documents() if text]
    merges = learn_merges("".join(texts))
    visible = [chr(byte) for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    alphabet = visible + [chr(256 + n) for n in range(256 - len(visible))]
    tokens = dict.fromkeys([*alphabet, *map("".join, merges), "<|endoftext|>"])
    folder.mkdir(parents=True, exist_ok=True)
    files = {
        "python.jsonl": "".join(json.dumps({"text": text}) + "\n" for text in texts),
        "vocab.json": json.dumps({token: n for n, token in enumerate(tokens)}),
        "merges.txt": "#version: 0.2\n" + "".join(f"{left} {right}\n" for left, right in merges),
    }
    for name, content in files.items():
        (folder / name).write_text(content, encoding="utf-8")
    preprocess = Path(__file__).resolve().parent.parent / "tools" / "preprocess_data.py"
    flags = "--input python.jsonl --output-prefix python --append-eod --workers 1"
    flags += " --vocab-file vocab.json --merge-file merges.txt"
    sys.exit(subprocess.run([sys.executable, preprocess, *flags.split()], cwd=folder).returncode)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
