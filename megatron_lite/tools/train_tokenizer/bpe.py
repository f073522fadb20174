"""Training a BPE (byte-pair encoding) tokenizer with the tokenizers library.

BPE is from Sennrich, Haddow and Birch, "Neural Machine Translation of Rare Words with Subword
Units" (https://arxiv.org/abs/1508.07909). The library keeps every distinct word that it is shown,
so it is shown a sample of a fixed size.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType
from typing import TYPE_CHECKING

from megatron_lite.allocation import guarding_allocation
from megatron_lite.data.corpus.flags import CorpusConfig
from megatron_lite.data.corpus.sources import corpus_inputs, open_corpus
from megatron_lite.messages import UserError, log, size
from megatron_lite.outputs import Inputs, Output
from megatron_lite.storage import AnyPath
from megatron_lite.tokenizer.extras import import_extra
from megatron_lite.tokenizer.folder import (
    GENERAL_CLASS,
    MODEL,
    SENTENCEPIECE,
    SETTINGS,
    TOKENIZER_FILES,
    as_json,
)
from megatron_lite.tokenizer.sentencepiece_twin import sentencepiece_twin
from megatron_lite.tools.train_tokenizer.flags import END_OF_DOCUMENT, VocabularyConfig
from megatron_lite.tools.train_tokenizer.sample import corpus_texts, sample_pieces
from megatron_lite.tools.train_tokenizer.schemes import train_byte_level, train_with_byte_fallback

if TYPE_CHECKING:
    import tokenizers

_HOLD_OUT_ONE_IN = 50  # pieces of the sample, on which the compression is then measured
_BYTES_PER_TOKEN_SLOT = 128  # what the library sets aside for each token that it is asked for
_RECEIPT = ".train-tokenizer.receipt"


def train_tokenizer(corpus: CorpusConfig, config: VocabularyConfig) -> None:
    """Train a BPE tokenizer on a sample of the corpus, and write it as a Hugging Face folder."""
    library = import_extra("tokenizers", "training a tokenizer")
    if not config.byte_level:
        import_extra("sentencepiece", "training a tokenizer")  # before the work, and not after it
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
    _refuse_learned_special_tokens(model, config.special_tokens)

    files = {folder / name: content for name, content in _files_of(model, config).items()}
    output.write(files, stale=_other_tokenizer_files(config))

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
    output.check(_other_tokenizer_files(config))
    output.check([folder / name for name in _written_names(config)], may_match=receipt.exists())
    output.require_writable()
    return output


def _written_names(config: VocabularyConfig) -> list[str]:
    """The names of the files that this tool writes."""
    if config.byte_level:
        return [SETTINGS, MODEL]
    return [SETTINGS, MODEL, SENTENCEPIECE]


def _other_tokenizer_files(config: VocabularyConfig) -> list[AnyPath]:
    """The files of a tokenizer folder that this tool does not write, and that must not remain."""
    return [config.output / name for name in TOKENIZER_FILES if name not in _written_names(config)]


def _files_of(model: "tokenizers.Tokenizer", config: VocabularyConfig) -> dict[str, bytes]:
    """The content of a trained tokenizer's files, by name. The one that marks it whole is last."""
    settings: dict[str, object] = {"tokenizer_class": GENERAL_CLASS, "eos_token": END_OF_DOCUMENT}
    files = {}
    if not config.byte_level:
        ids = model.get_vocab()
        tokens = sorted(ids, key=ids.__getitem__)
        files[SENTENCEPIECE] = sentencepiece_twin(
            tokens, config.all_special_tokens, END_OF_DOCUMENT
        )
        # Beside a tokenizer.model, llama.cpp takes both of these as true unless it is told.
        settings |= {"add_bos_token": False, "add_prefix_space": False}
    return files | {SETTINGS: as_json(settings), MODEL: model.to_str().encode()}


def _train_bpe(
    library: ModuleType, pieces: list[bytes], config: VocabularyConfig
) -> "tokenizers.Tokenizer":
    """Learn BPE merges from pieces of UTF-8 text. `library` is the tokenizers module."""
    text_bytes = sum(len(piece) for piece in pieces)
    log.info("learning from %s of text", size(text_bytes))
    # The library allocates for all tokens at once, and aborts the process if it cannot. Each merge
    # shortens the text, so there can be no more merges than it has bytes.
    vocab_size = min(config.vocab_size, config.min_vocab_size + text_bytes)

    train = train_byte_level if config.byte_level else train_with_byte_fallback
    needed_bytes = vocab_size * _BYTES_PER_TOKEN_SLOT + text_bytes
    with guarding_allocation(
        f"--vocab-size {config.vocab_size}", needed_bytes, "give a smaller one"
    ):
        return train(library, pieces, vocab_size, config.all_special_tokens)


def _refuse_learned_special_tokens(
    model: "tokenizers.Tokenizer", special_tokens: Sequence[str]
) -> None:
    """Refuse a special token that a merge spells too, since ordinary text would get its id."""
    merged = {left + right for left, right in json.loads(model.to_str())["model"]["merges"]}
    for token in special_tokens:
        if token in merged:
            raise UserError(
                f"--special-tokens {token!r} is also an ordinary token of this corpus, so plain "
                "text would get its id; write <|name|>"
            )


def _bytes_per_token(model: "tokenizers.Tokenizer", pieces: list[bytes]) -> float:
    """Measure how well a tokenizer compresses some text."""
    model.encode_special_tokens = True  # as ordinary text, which is how preprocessing takes them
    text_bytes = sum(len(piece) for piece in pieces)
    tokens = sum(len(model.encode(piece.decode())) for piece in pieces)
    return text_bytes / tokens
