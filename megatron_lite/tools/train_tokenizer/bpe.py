"""Training a byte-level BPE with the tokenizers library.

The library keeps every distinct word that it is shown, so it is shown a sample of a fixed size.
"""

import heapq
import random
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from megatron_lite.arguments.flags.preprocess import CorpusConfig, VocabularyConfig
from megatron_lite.data.corpus.batches import Run, checked, inputs_of, open_corpus, read_batches
from megatron_lite.limits import making_room
from megatron_lite.messages import UserError, log, size
from megatron_lite.outputs import Output
from megatron_lite.tokenizer.base import UnencodableText, whole_characters
from megatron_lite.tokenizer.bpe import WORDS
from megatron_lite.tokenizer.conversation import conversation_of, messages_of
from megatron_lite.tokenizer.folder import (
    GENERAL_CLASS,
    MODEL,
    SETTINGS,
    TOKENIZER_FILES,
    as_json,
)
from megatron_lite.tokenizer.sources import import_extra

_PIECE = 2**12  # characters; it also bounds a word, whose merges take quadratic time
_PIECE_COST = 128  # the bytes that Python's objects add to a piece
_HELD_OUT = 50  # one piece in so many
_TOKEN_COST = 128  # the bytes that the library sets aside for each token that it is asked for
_RECEIPT = ".train-tokenizer.receipt"


def train_tokenizer(corpus: CorpusConfig, config: VocabularyConfig) -> None:
    library = import_extra("tokenizers", "training a tokenizer")
    folder = config.output
    corpus, sources = open_corpus(corpus)
    # Datasets rely on a tokenizer's ids, so not even the same corpus replaces it with another.
    inputs = replace(inputs_of(corpus, sources), is_final=True)
    output = Output("train-tokenizer", "--output", folder / _RECEIPT, inputs, config.overwrite)
    rivals = [folder / name for name in TOKENIZER_FILES if name not in (SETTINGS, MODEL)]
    output.check(rivals)
    output.check([folder / SETTINGS, folder / MODEL], may_match=(folder / _RECEIPT).exists())
    output.require_writable()

    batches = read_batches(sources, corpus)
    batches = map(_as_text, batches) if corpus.sft else batches
    rows = (row for run in checked(batches, sources, corpus) for row in run.rows)
    pieces = _sample((text for _, texts in rows for text in texts), config.sample_mb * 10**6)
    if not pieces:
        raise UserError(f"there is no text in {corpus.name}; check the input and --json-keys")
    unseen = pieces[: len(pieces) // _HELD_OUT]
    seen = pieces[len(unseen) :]
    model = _trained(library, seen, config)
    settings = {"tokenizer_class": GENERAL_CLASS, "eos_token": config.reserved[0]}
    files = {folder / SETTINGS: as_json(settings), folder / MODEL: model.to_str().encode()}
    output.write(files, stale=rivals)

    tried, count = unseen or seen, model.get_vocab_size()
    model.encode_special_tokens = True
    fit = sum(map(len, tried)) / sum(len(model.encode(piece.decode())) for piece in tried)
    where = "held-out text" if unseen else "its training text"
    log.info("%s: %s tokens; %.2f bytes a token on %s", folder, f"{count:,}", fit, where)
    if count < config.vocab_size:
        log.warning("the text has too few words for --vocab-size %d", config.vocab_size)
    log.info("preprocess with --tokenizer-type HuggingFaceTokenizer --tokenizer-model %s", folder)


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


def _trained(library: Any, pieces: list[bytes], config: VocabularyConfig) -> Any:
    text_bytes = sum(map(len, pieces))
    log.info("learning from %s of text", size(text_bytes))
    # The library allocates for all tokens at once, and aborts the process if it cannot. Each merge
    # shortens the text, so there can be no more of them than it has bytes.
    vocab_size = min(config.vocab_size, 256 + len(config.reserved) + text_bytes)
    model, steps = library.Tokenizer(library.models.BPE()), library.pre_tokenizers
    words = steps.Split(library.Regex(WORDS), "isolated")
    model.pre_tokenizer = steps.Sequence([words, steps.ByteLevel(False, use_regex=False)])
    model.decoder = library.decoders.ByteLevel()
    trainer = library.trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=config.reserved,
        initial_alphabet=steps.ByteLevel.alphabet(),
        show_progress=False,
    )
    what = f"--vocab-size {config.vocab_size}"
    with making_room(what, vocab_size * _TOKEN_COST + text_bytes, "give a smaller one"):
        model.train_from_iterator(map(bytes.decode, pieces), trainer)
    return model
