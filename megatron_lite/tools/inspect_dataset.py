"""Describe datasets: their counts, lengths and splits, one document, and whether they are whole.

With --load and --iteration, show the samples that a step of that run trained on.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from megatron_lite.arguments.flag import build, flag, flags_of
from megatron_lite.arguments.flags.data import DEFAULT_SPLIT, SPLITS, TOKEN_BITS, split_bounds
from megatron_lite.arguments.flags.tokenizer import NO_EFFECT, REFUSED, TokenizerConfig
from megatron_lite.arguments.parser import foreign_flags, parse
from megatron_lite.arguments.releases import Release, translate_release
from megatron_lite.checkpoint.find import open_checkpoint
from megatron_lite.data.flat import Stream, names_shards, shards_of
from megatron_lite.data.indexed import IndexedDataset
from megatron_lite.data.order import Packs
from megatron_lite.data.paths import parse_blend
from megatron_lite.data.plan import Plan, cut
from megatron_lite.data.samples import Samples
from megatron_lite.data.sources import FlatSource, Source, check_tokens, open_source
from megatron_lite.messages import UserError, log
from megatron_lite.tokenizer import Tokenizer, build_tokenizer, restore_tokenizer
from megatron_lite.tokenizer.record import check_dataset_tokenizer, read_record
from megatron_lite.tools.command import command

_CHUNK = 1 << 24


@dataclass(frozen=True, kw_only=True)
class InspectConfig:
    """Inspection."""

    data_path: tuple[str, ...] = flag(
        (), "prefixes, a blend, or shards with no index; with --load, those that have moved"
    )
    token_bits: int = flag(0, "of an id in files with no header", choices=TOKEN_BITS)
    split: str = flag(DEFAULT_SPLIT, "the split whose sizes to show")
    seq_length: int = flag(1024, "the length at which to count samples", at_least=1)
    document: int = flag(0, "the number of the document to show", at_least=0)
    max_tokens: int | None = flag(
        None, "of a document to show (default 100; all with --load)", at_least=1
    )
    quick: bool = flag(False, "check the index, but do not read every token")
    load: Path | None = flag(None, "the folder of a run's checkpoints")
    iteration: int | None = flag(None, "the step to show, numbered as in the log", at_least=1)
    ckpt_step: int | None = flag(None, "go by this checkpoint and not the newest", at_least=0)
    data_cache_path: Path | None = flag(None, "that run's own flag, to use its indexes")

    def __post_init__(self) -> None:
        if bool(self.load) != bool(self.iteration) or not (self.load or self.data_path):
            raise UserError("give --data-path for a dataset, or --load and --iteration for a step")
        split_bounds(self.split)

    @property
    def prefixes(self) -> list[str]:
        return parse_blend(list(self.data_path), "--data-path")[0]


@command
def main(argv: Sequence[str]) -> None:
    foreign = foreign_flags(NO_EFFECT | {"tokens are never mapped": "--no-mmap-bin-files"}, REFUSED)
    given = parse(argv, __doc__, [InspectConfig, TokenizerConfig, Release], foreign)
    given, _ = translate_release(given)
    config = build(InspectConfig, given)
    names_a_tokenizer = any(item.name in given for item in flags_of(TokenizerConfig))
    if config.load and config.iteration:
        if names_a_tokenizer or given.keys() & {"split", "seq_length", "document", "quick"}:
            log.warning("flags that describe a dataset or tokenizer have no effect with --load")
        _show_step(config.load, config.iteration, config)
    else:
        named = build_tokenizer(build(TokenizerConfig, given)) if names_a_tokenizer else None
        for prefix in config.prefixes:
            if names_shards(prefix):
                _show_shards(prefix, named, config)
            else:
                _show_dataset(IndexedDataset(prefix), named, config)


def _show_shards(name: str, tokenizer: Tokenizer | None, config: InspectConfig) -> None:
    """Each set on its own, as a folder may hold those of several splits."""
    vocab_size = tokenizer.vocab_size if tokenizer else None
    sets: dict[Path, list[Stream]] = {}
    for path in shards_of(name):
        pattern = path.with_name(re.sub(r"\d+(?=\D*$)", "*", path.name))  # for its last number
        stream = Stream(str(path), vocab_size or 2**16, config.token_bits)
        sets.setdefault(pattern, []).append(stream)
    for pattern, files in sets.items():
        tokens = sum(file.tokens for file in files)
        kinds = sorted({f"{file.shards[0].format}, {file.shards[0].dtype}" for file in files})
        samples = max(tokens - 1, 0) // config.seq_length
        log.info(
            f"{pattern}\n  {len(files):,} shard{'s' * (len(files) > 1)} ({' and '.join(kinds)}), "
            f"{tokens:,} tokens, {samples:,} samples of --seq-length {config.seq_length}"
        )
        ids = files[0].span(0, min(files[0].tokens, config.max_tokens or 100))
        log.info("  it begins: %s", _decoded(ids, str(pattern), tokenizer))
        if not config.quick:
            largest = max(_largest_id(file, file.name, vocab_size) for file in files)
            log.info(f"  check: the files are whole; the largest id is {largest:,}")


def _show_dataset(dataset: IndexedDataset, named: Tokenizer | None, config: InspectConfig) -> None:
    dataset.check_documents()
    record = read_record(dataset.prefix)
    if named:
        check_dataset_tokenizer(dataset.prefix, named)
    known = named or record
    log.info("%s\n  tokenizer: %s", dataset.prefix, known.name if known else "not recorded")
    for line in (*_counts(dataset), *_splits(dataset, config)):
        log.info("  %s", line)
    if dataset.size:
        tokenizer = named or (record.rebuild() if record else None)
        log.info("  %s", _document(dataset, config, tokenizer))
    if config.quick:
        log.info("  check: the index is whole; the tokens were not read")
    else:
        size = known.vocab_size if known else None
        largest = _largest_id(dataset, dataset.prefix, size)
        within = f", within the vocabulary of {size:,}" if size else ""
        log.info(f"  check: the index and the tokens agree; the largest id is {largest:,}{within}")


def _counts(dataset: IndexedDataset) -> Iterator[str]:
    lengths = dataset.lengths
    yield (
        f"{len(dataset.documents) - 1:,} documents, {len(lengths):,} sequences, "
        f"{dataset.tokens:,} tokens of {dataset.dtype}, {dataset.size:,} bytes"
    )
    if not len(lengths):
        return
    yield (
        f"tokens in a sequence: least {lengths.min():,}, median {np.median(lengths):,.0f}, "
        f"mean {lengths.mean():,.1f}, most {lengths.max():,}"
    )
    counts, edges = np.histogram(lengths, [0, *(2**bits for bits in range(32))])
    filled = np.flatnonzero(counts)
    for n in range(filled[0], filled[-1] + 1):
        bar = "#" * int(np.ceil(40 * counts[n] / counts.max()))
        yield f"{f'{edges[n]:,} to {edges[n + 1] - 1:,}':>20} {counts[n]:>13,} {bar}".rstrip()


def _splits(dataset: IndexedDataset, config: InspectConfig) -> Iterator[str]:
    yield f"with --split {config.split} and --seq-length {config.seq_length}, one epoch has:"
    for name in SPLITS:
        first, last, tokens = cut(dataset.lengths, split_bounds(config.split), name)
        samples = max(tokens - 1, 0) // config.seq_length
        if dataset.holds_conversations:
            samples = Packs(dataset.lengths[first:last], config.seq_length + 1).count
        yield f"  {name}: {last - first:,} sequences, {tokens:,} tokens, {samples:,} samples"


def _document(dataset: IndexedDataset, config: InspectConfig, tokenizer: Tokenizer | None) -> str:
    number, count = config.document, len(dataset.documents) - 1
    if number >= count:
        raise UserError(f"--document {number} is not in {dataset.prefix}; give 0 to {count - 1}")
    first, last = dataset.documents[number : number + 2]
    length = int(dataset.lengths[first:last].sum(dtype=np.int64))
    offset = int(dataset.offsets[first]) if length else 0
    ids = dataset.read_at(offset, min(length, config.max_tokens or 100))
    hint = "" if tokenizer else " (give the tokenizer's flags to see text)"
    text = _decoded(ids, dataset.prefix, tokenizer)
    if tokenizer and dataset.holds_conversations:
        answers = ids[dataset.answers(int(first))[: len(ids)]]
        text += f"\n  of those, the loss is on: {_decoded(answers, dataset.prefix, tokenizer)}"
    return f"document {number}, {len(ids):,} of its {length:,} tokens{hint}: {text}"


def _decoded(ids: np.ndarray, name: str, tokenizer: Tokenizer | None) -> str:
    """The text in quotes, or with no tokenizer the list of ids."""
    check_tokens(ids, name, tokenizer.vocab_size if tokenizer else 2**31)
    numbers = ids.astype(np.int64).tolist()
    return repr(tokenizer.decode(numbers) if tokenizer else numbers)


def _largest_id(data: IndexedDataset | Stream, name: str, vocab_size: int | None) -> int:
    """Reads and checks every token."""
    largest, count = 0, data.tokens
    with tqdm(total=count, unit=" tokens", unit_scale=True, delay=2, leave=False) as bar:
        for at in range(0, count, _CHUNK):
            tokens = data.span(at, min(_CHUNK, count - at))
            check_tokens(tokens, name, vocab_size or 2**31)
            largest = max(largest, int(tokens.max()))
            bar.update(len(tokens))
    return largest


def _show_step(load: Path, iteration: int, config: InspectConfig) -> None:
    checkpoint = open_checkpoint(load, config.ckpt_step, verified=False)
    manifest = checkpoint.manifest
    tokenizer = restore_tokenizer(manifest.tokenizer, checkpoint.folder)
    positions = positions_of(manifest.data, iteration)
    samples = reopen(
        manifest.data, positions[0], tokenizer, config.prefixes, config.data_cache_path
    )
    if iteration > checkpoint.iteration:
        message = "%s is from before that step, so this is what its run was going to read"
        log.warning(message, checkpoint.folder)
    log.info(
        "iteration %d: samples %d to %d, which --iterations-to-skip %d passes over",
        *(iteration, positions[0], positions[-1], iteration - 1),
    )
    for position in positions:
        source, pieces = samples.locate(position)
        log.info("sample %d, from %s", position, source.name)
        for sequence, start, count in (piece for piece in pieces if piece[2]):
            ids = source.read(sequence, start, min(count, config.max_tokens or count))
            text = _decoded(ids, source.name, tokenizer)
            log.info("  %s: %s", _place(source, sequence, start, count), text)


def positions_of(state: Mapping[str, Any], iteration: int) -> range:
    """The training samples of the step that the log calls `iteration`."""
    if "custom" in state:
        raise UserError("that run read a recipe's dataset, which no tool opens; index it yourself")
    if not (earlier := [each for each in state["stretches"] if each[0] < iteration]):
        raise UserError(f"the checkpoint has no record of iteration {iteration}; give a later one")
    done, consumed, size = earlier[-1]
    if not size:
        raise UserError(f"the checkpoint's data ends at iteration {done}; give 1 to {done}")
    first = consumed + (iteration - 1 - done) * size
    return range(first, first + size)


def reopen(
    state: Mapping[str, Any],
    position: int,
    tokenizer: Tokenizer,
    moved: Sequence[str],
    cache_path: Path | None,
) -> Samples:
    """The phase that holds a position. Its files are among `moved`, or else where they were."""
    if not (phases := [old for old in state.get("train", []) if old["begins"] <= position]):
        raise UserError(f"the checkpoint has no record of sample {position}; give another step")
    plan = Plan.from_state(phases[-1])

    def opened(name: str) -> Source:
        known = [share.fingerprint for share in plan.sources]
        return open_source(name, plan.options, tokenizer, plan.seq_length, bool(plan.bounds), known)

    found = {source.fingerprint: source for source in map(opened, moved)}
    for share in plan.sources:
        try:
            source = found.get(share.fingerprint) or opened(share.name)
        except UserError as error:
            raise UserError(f"{error}. If it has moved, --data-path gives its place") from None
        if source.fingerprint != share.fingerprint:
            raise UserError(
                f"{share.name} holds other data than the run read; give --data-path a copy of that"
            )
        found[share.fingerprint] = source
    plan = plan.renamed([found[share.fingerprint].name for share in plan.sources])
    sources = {source.name: source for source in found.values()}
    return Samples("train", plan, sources, tokenizer.vocab_size, cache_path)


def _place(source: Source, sequence: int, start: int, count: int) -> str:
    """Where a piece of a sample lies, as "document 7, tokens 0 to 99"."""
    document = f"document {sequence}, "
    if isinstance(source, IndexedDataset):  # where a document may be several sequences
        number = bisect_right(source.documents, sequence) - 1
        start += int(source.lengths[source.documents[number] : sequence].sum(dtype=np.int64))
        document = f"document {number}, "
    elif isinstance(source, FlatSource):
        document, start = "", source.place_of(sequence, start)
    return f"{document}tokens {start} to {start + count - 1}"
