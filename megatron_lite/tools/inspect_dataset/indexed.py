"""Describing and checking an indexed dataset, which is Megatron's pair of .bin and .idx files."""

import math

import numpy as np

from megatron_lite.arguments.flags.data import SPLITS, split_bounds
from megatron_lite.data.indexed import IndexedDataset
from megatron_lite.data.packing import Packs
from megatron_lite.data.plan import cut
from megatron_lite.messages import UserError, counted, log
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.record import check_dataset_tokenizer, read_record
from megatron_lite.tools.inspect_dataset.flags import InspectConfig
from megatron_lite.tools.inspect_dataset.tokens import (
    check_all_tokens,
    count_samples,
    format_tokens,
)

_HISTOGRAM_EDGES = [0, *(2**bits for bits in range(32))]
_HISTOGRAM_WIDTH = 40  # characters


def show_indexed_dataset(
    dataset: IndexedDataset, tokenizer: Tokenizer | None, config: InspectConfig
) -> None:
    """Log a dataset's sizes, its splits and one of its documents, and check that it is intact.

    `tokenizer` is the one that the flags name. Without it, the dataset's recorded one is used.
    """
    dataset.check_documents()
    record = read_record(dataset.prefix)
    tokenizer_name = "not recorded"
    vocab_size = None
    if tokenizer:
        check_dataset_tokenizer(dataset.prefix, tokenizer)
        tokenizer_name = tokenizer.name
        vocab_size = tokenizer.vocab_size
    elif record:
        tokenizer_name = record.name
        vocab_size = record.vocab_size
    log.info("%s\n  tokenizer: %s", dataset.prefix, tokenizer_name)

    _show_sizes(dataset)
    _show_splits(dataset, config)
    if dataset.size:
        if record and not tokenizer:
            tokenizer = record.rebuild()
        _show_document(dataset, tokenizer, config)

    if config.quick:
        log.info("  check: the index is whole; the tokens were not read")
        return
    largest = check_all_tokens(dataset, dataset.prefix, vocab_size)
    verdict = f"the index and the tokens agree; the largest id is {largest:,}"
    if vocab_size:
        verdict += f", within the vocabulary of {vocab_size:,}"
    log.info("  check: %s", verdict)


def _show_sizes(dataset: IndexedDataset) -> None:
    """Log the numbers of documents, sequences and tokens, and how long the sequences are."""
    lengths = dataset.lengths
    log.info(
        f"  {counted(len(dataset.documents) - 1, 'document')}, "
        f"{counted(len(lengths), 'sequence')}, "
        f"{counted(dataset.tokens, 'token')} of {dataset.dtype}, {dataset.size:,} bytes"
    )
    if len(lengths) == 0:
        return
    log.info(
        f"  tokens in a sequence: least {lengths.min():,}, median {np.median(lengths):,.0f}, "
        f"mean {lengths.mean():,.1f}, most {lengths.max():,}"
    )
    _show_histogram(lengths)


def _show_histogram(lengths: np.ndarray) -> None:
    """Log a bar chart of sequence lengths, with a bin for each power of two."""
    counts, edges = np.histogram(lengths, _HISTOGRAM_EDGES)
    filled_bins = np.flatnonzero(counts)
    for index in range(filled_bins[0], filled_bins[-1] + 1):
        label = f"{edges[index]:,} to {edges[index + 1] - 1:,}"
        bar = "#" * math.ceil(_HISTOGRAM_WIDTH * counts[index] / counts.max())
        log.info(f"  {label:>20} {counts[index]:>13,} {bar}".rstrip())


def _show_splits(dataset: IndexedDataset, config: InspectConfig) -> None:
    """Log how many sequences, tokens and samples `--split` gives to each split."""
    log.info(f"  with --split {config.split} and --seq-length {config.seq_length}, one epoch has:")
    bounds = split_bounds(config.split)
    for split in SPLITS:
        start, end, tokens = cut(dataset.lengths, bounds, split)
        if dataset.holds_conversations:  # which are packed into samples, and never cut across two
            samples = Packs(dataset.lengths[start:end], config.seq_length + 1).count
        else:
            samples = count_samples(tokens, config.seq_length)
        log.info(
            f"    {split}: {counted(end - start, 'sequence')}, {counted(tokens, 'token')}, "
            f"{counted(samples, 'sample')}"
        )


def _show_document(
    dataset: IndexedDataset, tokenizer: Tokenizer | None, config: InspectConfig
) -> None:
    """Log the start of the document that `--document` names, and a conversation's answers in it."""
    number = config.document
    count = len(dataset.documents) - 1
    if number >= count:
        raise UserError(f"--document {number} is not in {dataset.prefix}; give 0 to {count - 1}")
    first_sequence = int(dataset.documents[number])
    end_sequence = int(dataset.documents[number + 1])
    length = int(dataset.lengths[first_sequence:end_sequence].sum(dtype=np.int64))
    offset = 0  # an empty document may have no sequence, and so no offset
    if length:
        offset = int(dataset.offsets[first_sequence])
    ids = dataset.read_at(offset, min(length, config.preview_tokens))

    heading = f"document {number}, {len(ids):,} of its {length:,} tokens"
    if not tokenizer:
        heading += " (give the tokenizer's flags to see text)"
    log.info("  %s: %s", heading, format_tokens(ids, dataset.prefix, tokenizer))
    if tokenizer and dataset.holds_conversations:
        is_answer = dataset.answers(first_sequence)[: len(ids)]
        answers = format_tokens(ids[is_answer], dataset.prefix, tokenizer)
        log.info("  of those, the loss is on: %s", answers)
