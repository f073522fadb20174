"""The tokens that `tools/evaluate.py` scores: a corpus's texts, or a part of a dataset."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from megatron_lite.allocation import guarding_allocation
from megatron_lite.arguments.flags.data import DEFAULT_SPLIT, split_bounds
from megatron_lite.checkpoint.lineage import ancestors_of
from megatron_lite.data.corpus.batches import read_batches
from megatron_lite.data.corpus.file_source import FileSource
from megatron_lite.data.corpus.flags import CorpusConfig
from megatron_lite.data.corpus.reporting import checked_segments
from megatron_lite.data.corpus.sources import open_corpus
from megatron_lite.data.flat import names_shards
from megatron_lite.data.indexed import prefix_of
from megatron_lite.data.mapping import map_range
from megatron_lite.data.plan import cut
from megatron_lite.data.sources import FlatSource, IndexedSource, check_tokens
from megatron_lite.inference.flags import ScoringConfig
from megatron_lite.inference.trained import Trained
from megatron_lite.messages import UserError
from megatron_lite.storage import absolute, as_path
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.base import UnencodableText, replace_lone_surrogates
from megatron_lite.tokenizer.sizes import token_bytes

HUB_WINDOW = 2048  # the default length of a window, for a model with no run of ours
COUNTED_AT_ONCE = 2**20  # tokens whose bytes are summed in one array
RECORD_SUFFIXES = {
    ".json",
    ".jsonl",
    ".ndjson",
    ".csv",
    ".tsv",
    ".xlsx",
    ".parquet",
    ".pq",
    ".arrow",
}


@dataclass(frozen=True)
class TokenStream:
    """Tokens to score, of which all but the first are predicted."""

    name: str  # for messages
    tokens: np.ndarray
    text_bytes: int  # in UTF-8, of the text that the predicted tokens stand for


class _Splitting(NamedTuple):
    """How a dataset is divided into its train, valid and test splits."""

    bounds: list[float] | None  # None leaves it undivided
    seq_length: int  # which sets the size of the parts that shards are cut into


def corpus_stream(
    corpus: CorpusConfig, tokenizer: Tokenizer, max_tokens: int | None
) -> TokenStream:
    """Tokenize a corpus, and join its texts as `preprocess_data.py --append-eod` does."""
    documents: list[np.ndarray] = []
    count = 0
    text_bytes = 0
    for place, text in _texts(_with_format(corpus)):
        try:
            documents.append(tokenizer.encode_array(text, corpus.special_tokens_in_text))
        except UnencodableText as error:
            raise UserError(f"{place}: {error}") from None
        count += len(documents[-1])
        text_bytes += len(replace_lone_surrogates(text).encode())
        if max_tokens and count > max_tokens + 1 and len(documents) > 1:
            break
    if len(documents) > 1 and tokenizer.eod >= 0:  # characters have no end of document
        documents = [np.append(ids, np.int32(tokenizer.eod)) for ids in documents]
    tokens = np.concatenate([np.zeros(0, np.int32), *documents])  # there may be none
    stream = _checked_stream(corpus.name, tokens, tokenizer, max_tokens)
    is_complete = len(stream.tokens) == len(tokens)
    if stream.text_bytes and is_complete and not corpus.special_tokens_in_text:
        # The text's own size is exact, even where the tokenizer normalises it.
        first_token_bytes = int(token_bytes(tokenizer)[tokens[0]])  # which is not predicted
        return replace(stream, text_bytes=text_bytes - first_token_bytes)
    return stream


def _with_format(corpus: CorpusConfig) -> CorpusConfig:
    """Set the format to plain text for a lone file that holds no records, such as source code."""
    if corpus.input_format or len(corpus.input) != 1:
        return corpus
    path = as_path(corpus.input[0])
    suffixes = {suffix.lower() for suffix in Path(path.name).suffixes}
    if RECORD_SUFFIXES & suffixes or not path.is_file():
        return corpus
    as_json = FileSource(str(path), replace(corpus, input_format="json"))
    with suppress(UserError, StopIteration):
        _, first_record = next(as_json.records())
        if isinstance(first_record, dict):
            return corpus
    return replace(corpus, input_format="text")


def _texts(corpus: CorpusConfig) -> Iterator[tuple[str, str]]:
    """Yield the place of each text that is not empty, for messages, and the text."""
    corpus, sources = open_corpus(corpus)
    if corpus.sft:
        raise UserError(
            f"{corpus.name} is read as conversations, which this tool does not score; preprocess "
            "them, and give the dataset to pretrain_gpt.py with --sft and --skip-train"
        )
    for segment in checked_segments(read_batches(sources, corpus), sources, corpus):
        source = sources[segment.source]
        for number, texts in segment.rows:
            for text in filter(None, texts):
                yield f"{source.name}, {source.unit} {number}", text


def dataset_stream(config: ScoringConfig, trained: Trained) -> TokenStream:
    """Read the tokens of --data-path, or of one split of it, divided just as training does."""
    name = str(config.data_path)
    tokenizer = trained.tokenizer
    bounds, seq_length = _splitting_for(config, trained)
    source = _open(config, tokenizer, seq_length, bool(bounds))
    first, last, count = cut(source.lengths, bounds, config.part)
    if isinstance(source, FlatSource):
        start = source.place_of(first, 0)
        count = source.place_of(last, 0) - start
        if config.max_tokens:
            count = min(count, config.max_tokens + 1)
        with guarding_allocation(name, 8 * count, "give --max-tokens"):
            tokens = source.span(start, count)
    else:
        start = int(source.lengths[:first].sum(dtype=np.int64))
        if config.max_tokens:
            count = min(count, config.max_tokens + 1)
        width = source.dtype.itemsize
        tokens = map_range(source.file, start * width, (start + count) * width).view(source.dtype)
    if bounds:
        name = f"the {config.part} split of {name}"
        if len(tokens) < 2:
            raise UserError(f"{name} has under two tokens; give held-out data, or another --split")
    return _checked_stream(name, tokens, tokenizer, config.max_tokens)


def _splitting_for(config: ScoringConfig, trained: Trained) -> _Splitting:
    """Decide how to divide the dataset: by the shares of --split, or else as training did.

    Data that the model never trained on stays undivided, unless --split names a part.
    """
    length = trained.flags.get("seq_length")
    if not length:
        length = config.seq_length or HUB_WINDOW
    if config.shares:
        return _Splitting(split_bounds(config.shares), length)
    known = _splitting_in_training(config, trained, length)
    if known and not known.bounds and config.part != "train":
        raise UserError(
            f"the model was trained on all of {config.data_path}, so that has no {config.part} "
            "split; give held-out data, or --split train to score it anyway"
        )
    if known:
        return known
    if not config.split:
        return _Splitting(None, length)
    if not trained.flags.keys() & {"data_path", "data_args_path"}:
        raise UserError(
            f"no run is known to have cut this model's data; give the shares too, as in --split "
            f"{config.part} {DEFAULT_SPLIT}"
        )
    return _Splitting(split_bounds(trained.flags.get("split", DEFAULT_SPLIT)), length)


def _splitting_in_training(
    config: ScoringConfig, trained: Trained, length: int
) -> _Splitting | None:
    """Find the splitting of the latest phase, of the run or its ancestors, that used this data."""
    checkpoint = trained.source.checkpoint
    if not checkpoint:
        return _splitting_by_name(str(config.data_path), trained.source.data_flags, length)
    opened = cache(partial(_open, config, trained.tokenizer))
    for saved in ancestors_of(checkpoint):
        for phase in reversed(saved.manifest.data.get("train", [])):
            source = opened(phase["seq_length"], bool(phase["bounds"]))
            for share in phase["sources"]:
                has_same_path = share["name"] == absolute(source.name)
                if has_same_path or share["fingerprint"] == source.fingerprint:
                    return _Splitting(phase["bounds"], phase["seq_length"])
    return None


def _splitting_by_name(data_path: str, flags: Mapping[str, Any], length: int) -> _Splitting | None:
    """Find how another program's run divided this dataset, if its flags name one of that name."""
    words = flags.get("data_path")
    if not isinstance(words, list):
        return None
    # Its paths may be those of another machine, and it keeps no fingerprints.
    names = {Path(str(word)).name for word in words}
    if Path(prefix_of(data_path)).name not in names:
        return None
    shares = str(flags.get("split") or DEFAULT_SPLIT)
    return _Splitting(split_bounds(shares), length)


def _open(
    config: ScoringConfig, tokenizer: Tokenizer, seq_length: int, is_cut: bool
) -> FlatSource | IndexedSource:
    """Open --data-path, as flat shards of ids or as an indexed dataset."""
    name = str(config.data_path)
    if names_shards(name):
        return FlatSource(name, tokenizer.vocab_size, seq_length, is_cut, config.token_bits)
    return IndexedSource(name, tokenizer)


def _checked_stream(
    name: str, tokens: np.ndarray, tokenizer: Tokenizer, max_tokens: int | None
) -> TokenStream:
    """Make the stream of the first `max_tokens`: check their ids, and count their text's bytes."""
    if max_tokens:
        tokens = tokens[: max_tokens + 1]
    if len(tokens) < 2:
        raise UserError(f"{name} has under two tokens; give more text")
    check_tokens(tokens, name, tokenizer.vocab_size)
    sizes = token_bytes(tokenizer)
    parts = np.split(tokens[1:], range(COUNTED_AT_ONCE, len(tokens), COUNTED_AT_ONCE))
    text_bytes = sum(int(sizes[part.astype(int)].sum()) for part in parts)
    return TokenStream(name, tokens, text_bytes)
