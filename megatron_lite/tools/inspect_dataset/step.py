"""Showing the samples that one training step read, from the data state in the run's checkpoint."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from megatron_lite.checkpoint.find import open_checkpoint
from megatron_lite.data.indexed import IndexedDataset
from megatron_lite.data.plan import Plan
from megatron_lite.data.samples import Samples
from megatron_lite.data.sources import FlatSource, Source, open_source
from megatron_lite.messages import UserError, log
from megatron_lite.storage import AnyPath
from megatron_lite.tokenizer import Tokenizer, restore_tokenizer
from megatron_lite.tools.inspect_dataset.flags import InspectConfig
from megatron_lite.tools.inspect_dataset.tokens import format_tokens


def show_step(load: AnyPath, iteration: int, config: InspectConfig) -> None:
    """Log each sample that the run saved in `load` trained on at `iteration`, with its origin."""
    checkpoint = open_checkpoint(load, config.ckpt_step, verified=False)
    data_state = checkpoint.manifest.data
    tokenizer = restore_tokenizer(checkpoint.manifest.tokenizer, checkpoint.folder)
    positions = positions_of(data_state, iteration)
    samples = reopen(data_state, positions[0], tokenizer, config.prefixes, config.data_cache_path)

    if iteration > checkpoint.iteration:
        log.warning(
            "%s is from before that step, so this is what its run was going to read",
            checkpoint.folder,
        )
    log.info(
        f"iteration {iteration}: samples {positions[0]} to {positions[-1]}, "
        f"which --iterations-to-skip {iteration - 1} passes over"
    )
    for position in positions:
        _show_sample(samples, position, tokenizer, config.max_tokens)


def positions_of(data_state: Mapping[str, Any], iteration: int) -> range:
    """The positions, in the run's order of training samples, of the samples of one step.

    `data_state` is a checkpoint's, and `iteration` counts from 1 as the log does.
    """
    if "custom" in data_state:
        raise UserError("that run read a recipe's dataset, which no tool opens; index it yourself")
    # A stretch is a series of steps with one global batch size. It is stored as the number of
    # steps before it, the number of samples before it, and that batch size.
    begun = [stretch for stretch in data_state["stretches"] if stretch[0] < iteration]
    if not begun:
        raise UserError(f"the checkpoint has no record of iteration {iteration}; give a later one")
    steps_before, samples_before, batch_size = begun[-1]
    if not batch_size:
        raise UserError(
            f"the checkpoint's data ends at iteration {steps_before}; give 1 to {steps_before}"
        )
    first = samples_before + (iteration - 1 - steps_before) * batch_size
    return range(first, first + batch_size)


def reopen(
    data_state: Mapping[str, Any],
    position: int,
    tokenizer: Tokenizer,
    moved: Sequence[str],
    cache_path: AnyPath | None,
) -> Samples:
    """Reopen a checkpoint's training data, for the phase that holds the sample at `position`.

    Each dataset is recognized by its fingerprint among the paths in `moved`, or else is opened
    where the run read it.
    """
    begun = [phase for phase in data_state.get("train", []) if phase["begins"] <= position]
    if not begun:
        raise UserError(f"the checkpoint has no record of sample {position}; give another step")
    plan = Plan.from_state(begun[-1])

    by_fingerprint = _open_sources(plan, tokenizer, moved)
    plan = plan.renamed([by_fingerprint[share.fingerprint].name for share in plan.sources])
    by_name = {source.name: source for source in by_fingerprint.values()}
    return Samples("train", plan, by_name, tokenizer.vocab_size, cache_path)


def _open_sources(plan: Plan, tokenizer: Tokenizer, moved: Sequence[str]) -> dict[str, Source]:
    """Open the datasets in `moved`, and those of the plan that are not among them.

    Returns them by fingerprint. Refuses a dataset that has changed since the run read it.
    """
    known = [share.fingerprint for share in plan.sources]

    def open_path(name: str) -> Source:
        return open_source(name, plan.options, tokenizer, plan.seq_length, bool(plan.bounds), known)

    by_fingerprint = {}
    for name in moved:
        source = open_path(name)
        by_fingerprint[source.fingerprint] = source

    for share in plan.sources:
        if share.fingerprint in by_fingerprint:
            continue
        try:
            source = open_path(share.name)
        except UserError as error:
            raise UserError(f"{error}. If it has moved, --data-path gives its place") from None
        if source.fingerprint != share.fingerprint:
            raise UserError(
                f"{share.name} holds other data than the run read; give --data-path a copy of that"
            )
        by_fingerprint[share.fingerprint] = source
    return by_fingerprint


def _show_sample(
    samples: Samples, position: int, tokenizer: Tokenizer, max_tokens: int | None
) -> None:
    """Log one sample, as the pieces of documents that it is made of."""
    source, pieces = samples.locate(position)
    log.info("sample %d, from %s", position, source.name)
    for sequence, start, count in pieces:
        if count == 0:
            continue
        shown = count if max_tokens is None else min(count, max_tokens)
        text = format_tokens(source.read(sequence, start, shown), source.name, tokenizer)
        log.info("  %s: %s", _describe_piece(source, sequence, start, count), text)


def _describe_piece(source: Source, sequence: int, start: int, count: int) -> str:
    """Say where a piece of a sample lies in its dataset, as in "document 7, tokens 0 to 99"."""
    if isinstance(source, FlatSource):  # which has no documents
        start = source.place_of(sequence, start)
        return f"tokens {start} to {start + count - 1}"

    document = sequence
    if isinstance(source, IndexedDataset):  # where a document may be several sequences
        document = bisect_right(source.documents, sequence) - 1
        earlier_lengths = source.lengths[source.documents[document] : sequence]
        start += int(earlier_lengths.sum(dtype=np.int64))
    return f"document {document}, tokens {start} to {start + count - 1}"
