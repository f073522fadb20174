"""The race's corpus: Python's standard library, or any text, in 4,096 BPE tokens.

python -m benchmarks.race.corpus FOLDER [--text FILE]

The folder gets train.bin, val.bin and tokenizer.json. No document is in both splits.
"""

import argparse
import random
import sysconfig
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

VOCABULARY = 4096
END_OF_DOCUMENT = 0
VALIDATION_DOCUMENTS = 60
VALIDATION_TOKENS = 65_537
LONGEST_DOCUMENT = 20_000  # in characters, so that no long table weighs much
PIECE = 5000  # the characters of a text that count as one document


def write_corpus(folder: Path, text: Path | None = None) -> None:
    documents = _pieces_of(text) if text else _standard_library()
    random.Random(0).shuffle(documents)
    documents = [document[:LONGEST_DOCUMENT] for document in documents]
    validation = documents[:VALIDATION_DOCUMENTS]
    training = documents[VALIDATION_DOCUMENTS:]

    tokenizer = _train_tokenizer(training)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    _encode(tokenizer, validation)[:VALIDATION_TOKENS].tofile(folder / "val.bin")
    _encode(tokenizer, training).tofile(folder / "train.bin")


def _standard_library() -> list[str]:
    paths = sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py"))
    texts = [x.read_text("utf-8", "replace") for x in paths if "site-packages" not in x.parts]
    return [text for text in texts if text]


def _pieces_of(path: Path) -> list[str]:
    text = path.read_text("utf-8")
    return [text[start : start + PIECE] for start in range(0, len(text), PIECE)]


def _train_tokenizer(documents: list[str]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|endoftext|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(documents, trainer)
    return tokenizer


def _encode(tokenizer: Tokenizer, documents: list[str]) -> np.ndarray:
    ids = []
    for encoding in tokenizer.encode_batch(documents):
        ids += [*encoding.ids, END_OF_DOCUMENT]
    return np.array(ids, np.uint16)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--text", type=Path, help="by default, this Python's standard library")
    write_corpus(**vars(parser.parse_args()))
