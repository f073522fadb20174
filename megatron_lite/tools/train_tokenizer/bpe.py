"""Training a byte-level BPE (byte-pair encoding) tokenizer with the tokenizers library.

BPE is from Sennrich, Haddow and Birch, "Neural Machine Translation of Rare Words with Subword
Units" (https://arxiv.org/abs/1508.07909). Applying it to bytes follows GPT-2. The library keeps
every distinct word that it is shown, so it is shown a sample of a fixed size.
"""

from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from megatron_lite.allocation import guarding_allocation
from megatron_lite.data.corpus.flags import CorpusConfig
from megatron_lite.data.corpus.sources import corpus_inputs, open_corpus
from megatron_lite.messages import UserError, log, size
from megatron_lite.outputs import Inputs, Output
from megatron_lite.tokenizer.bpe import WORDS
from megatron_lite.tokenizer.extras import import_extra
from megatron_lite.tokenizer.folder import (
    GENERAL_CLASS,
    MODEL,
    SETTINGS,
    TOKENIZER_FILES,
    as_json,
)
from megatron_lite.tools.train_tokenizer.flags import END_OF_DOCUMENT, VocabularyConfig
from megatron_lite.tools.train_tokenizer.sample import corpus_texts, sample_pieces

if TYPE_CHECKING:
    import tokenizers

_HOLD_OUT_ONE_IN = 50  # pieces of the sample, on which the compression is then measured
_BYTES_PER_TOKEN_SLOT = 128  # what the library sets aside for each token that it is asked for
_RECEIPT = ".train-tokenizer.receipt"


def train_tokenizer(corpus: CorpusConfig, config: VocabularyConfig) -> None:
    """Train a BPE tokenizer on a sample of the corpus, and write it as a Hugging Face folder."""
    library = import_extra("tokenizers", "training a tokenizer")
    folder = config.output
    corpus, sources = open_corpus(corpus)
    output = _checked_output(corpus_inputs(corpus, sources), config)

    pieces = sample_pieces(corpus_texts(sources, corpus), config.sample_mb * 10**6)
    if not pieces:
        raise UserError(f"there is no text in {corpus.name}; check the input and --json-keys")
    held_out_count = len(pieces) // _HOLD_OUT_ONE_IN
    held_out_pieces = pieces[:held_out_count]
    training_pieces = pieces[held_out_count:]
    model = _train_bpe(library, training_pieces, config)

    settings = {"tokenizer_class": GENERAL_CLASS, "eos_token": END_OF_DOCUMENT}
    files = {folder / SETTINGS: as_json(settings), folder / MODEL: model.to_str().encode()}
    output.write(files, stale=_other_tokenizer_files(folder))

    if held_out_pieces:
        fit = f"{_bytes_per_token(model, held_out_pieces):.2f} bytes a token on held-out text"
    else:
        fit = f"{_bytes_per_token(model, training_pieces):.2f} bytes a token on its training text"
    vocab_size = model.get_vocab_size()
    log.info(f"{folder}: {vocab_size:,} tokens; {fit}")
    if vocab_size < config.vocab_size:
        log.warning("the text has too few words for --vocab-size %d", config.vocab_size)
    log.info("preprocess with --tokenizer-type HuggingFaceTokenizer --tokenizer-model %s", folder)


def _checked_output(inputs: Inputs, config: VocabularyConfig) -> Output:
    """Check, before training, that the tokenizer may be written to `--output`, and can be."""
    folder = config.output
    receipt = folder / _RECEIPT
    # Datasets rely on a tokenizer's ids, so not even the same corpus replaces it with another.
    inputs = replace(inputs, is_final=True)
    output = Output("train-tokenizer", "--output", receipt, inputs, config.overwrite)
    output.check(_other_tokenizer_files(folder))
    output.check([folder / SETTINGS, folder / MODEL], may_match=receipt.exists())
    output.require_writable()
    return output


def _other_tokenizer_files(folder: Path) -> list[Path]:
    """The files of a tokenizer folder that this tool does not write, and that must not remain."""
    return [folder / name for name in TOKENIZER_FILES if name not in (SETTINGS, MODEL)]


def _train_bpe(
    library: ModuleType, pieces: list[bytes], config: VocabularyConfig
) -> "tokenizers.Tokenizer":
    """Learn BPE merges from pieces of UTF-8 text. `library` is the tokenizers module."""
    text_bytes = sum(len(piece) for piece in pieces)
    log.info("learning from %s of text", size(text_bytes))
    # The library allocates for all tokens at once, and aborts the process if it cannot. Each merge
    # shortens the text, so there can be no more merges than it has bytes.
    vocab_size = min(config.vocab_size, config.min_vocab_size + text_bytes)

    pre_tokenizers = library.pre_tokenizers
    split_into_words = pre_tokenizers.Split(library.Regex(WORDS), behavior="isolated")
    map_to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    model = library.Tokenizer(library.models.BPE())
    model.pre_tokenizer = pre_tokenizers.Sequence([split_into_words, map_to_bytes])
    model.decoder = library.decoders.ByteLevel()

    trainer = library.trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=config.all_special_tokens,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    needed_bytes = vocab_size * _BYTES_PER_TOKEN_SLOT + text_bytes
    with guarding_allocation(
        f"--vocab-size {config.vocab_size}", needed_bytes, "give a smaller one"
    ):
        model.train_from_iterator((piece.decode() for piece in pieces), trainer)
    return model


def _bytes_per_token(model: "tokenizers.Tokenizer", pieces: list[bytes]) -> float:
    """Measure how well a tokenizer compresses some text."""
    model.encode_special_tokens = True  # as ordinary text, which is how preprocessing takes them
    text_bytes = sum(len(piece) for piece in pieces)
    tokens = sum(len(model.encode(piece.decode())) for piece in pieces)
    return text_bytes / tokens
