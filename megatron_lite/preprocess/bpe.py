"""Training a byte-level BPE with the tokenizers library.

The library keeps every distinct word that it is shown, so it is shown a sample of a fixed size.
"""

import heapq
import json
import random
from collections.abc import Iterable, Iterator
from typing import Any

from megatron_lite.files import publish
from megatron_lite.flags.preprocess import CorpusConfig, VocabularyConfig
from megatron_lite.messages import UserError, log, size
from megatron_lite.preprocess.output import staging
from megatron_lite.preprocess.runs import Run, checked, open_corpus, read_batches
from megatron_lite.tokenizer.base import UnencodableText, whole_characters
from megatron_lite.tokenizer.conversation import conversation_of, messages_of
from megatron_lite.tokenizer.folder import GENERAL_CLASS, MODEL, SETTINGS
from megatron_lite.tokenizer.sources import import_extra

# As in Qwen2: GPT-4's words, but each digit alone.
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_PIECE = 2**12  # characters; it also bounds a word, whose merges take quadratic time
_PIECE_COST = 128  # the bytes that Python's objects add to a piece
_HELD_OUT = 50  # one piece in so many


def train_tokenizer(corpus: CorpusConfig, config: VocabularyConfig) -> None:
    library, output = import_extra("tokenizers", "training a tokenizer"), config.output
    if output.is_file() or any((output / name).exists() for name in (MODEL, SETTINGS)):
        raise UserError(f"--output {output} is taken, and data may rely on it; give a new folder")
    corpus, sources = open_corpus(corpus)
    batches = read_batches(sources, corpus)
    batches = map(_as_text, batches) if corpus.sft else batches
    rows = (row for run in checked(batches, sources, corpus) for row in run.rows)
    with staging(str(output), "--output") as folder:
        pieces = _sample((text for _, texts in rows for text in texts), config.sample_mb * 10**6)
        if not pieces:
            raise UserError(f"there is no text in {corpus.name}; check the input and --json-keys")
        unseen, seen = pieces[: len(pieces) // _HELD_OUT], pieces[len(pieces) // _HELD_OUT :]
        log.info("learning from %s of text", size(sum(map(len, seen))))
        model = _trained(library, map(bytes.decode, seen), config)
        settings = {"tokenizer_class": GENERAL_CLASS, "eos_token": config.reserved[0]}
        (folder / MODEL).write_bytes(model.to_str().encode())
        (folder / SETTINGS).write_text(json.dumps(settings, indent=2))
        output.mkdir(exist_ok=True)
        publish({folder / name: output / name for name in (SETTINGS, MODEL)})

    tried, count = unseen or seen, model.get_vocab_size()
    model.encode_special_tokens = True
    fit = sum(map(len, tried)) / sum(len(model.encode(piece.decode())) for piece in tried)
    where = "held-out text" if unseen else "its training text"
    log.info("%s: %s tokens; %.2f bytes a token on %s", output, f"{count:,}", fit, where)
    if count < config.vocab_size:
        log.warning("the text has too few words for --vocab-size %d", config.vocab_size)
    log.info("preprocess with --tokenizer-type HuggingFaceTokenizer --tokenizer-model %s", output)


def _as_text(batch: list[Run]) -> list[Run]:
    """Each conversation as the texts of its messages."""
    for run in batch:
        for place, values in run.rows:
            try:
                values[:] = [each["content"] for each in messages_of(conversation_of(values)[0])]
            except UnencodableText as error:
                values.clear()
                run.faults.append((place, str(error)))
    return batch


def _sample(texts: Iterable[str], most: int) -> list[bytes]:
    """Each piece draws a number, and those with the largest stay. They come in random order."""
    kept: list[tuple[float, bytes]] = []
    draw, held = random.Random(0).random, 0
    for text in texts:
        for start in range(0, len(text), _PIECE):
            piece = whole_characters(text[start : start + _PIECE]).encode()
            heapq.heappush(kept, (draw(), piece))
            held += len(piece) + _PIECE_COST
            while held > most:
                held -= len(heapq.heappop(kept)[1]) + _PIECE_COST
    return [piece for _, piece in sorted(kept)]


def _trained(library: Any, texts: Iterator[str], config: VocabularyConfig) -> Any:
    model, steps = library.Tokenizer(library.models.BPE()), library.pre_tokenizers
    words = steps.Split(library.Regex(WORDS), "isolated")
    model.pre_tokenizer = steps.Sequence([words, steps.ByteLevel(False, use_regex=False)])
    model.decoder = library.decoders.ByteLevel()
    trainer = library.trainers.BpeTrainer(
        vocab_size=config.vocab_size,
        min_frequency=2,
        special_tokens=config.reserved,
        initial_alphabet=steps.ByteLevel.alphabet(),
        show_progress=False,
    )
    model.train_from_iterator(texts, trainer)
    return model
