"""A model's loss on one stream of tokens. Each but the first is predicted once, in its window."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from tqdm import trange

from megatron_lite.data.flat import names_shards
from megatron_lite.data.plan import cut
from megatron_lite.data.sources import FlatSource, IndexedSource, check_tokens
from megatron_lite.files import read_text
from megatron_lite.flags.data import DEFAULT_SPLIT, split_bounds
from megatron_lite.flags.inference import ScoringConfig
from megatron_lite.flags.run import TrainingConfig
from megatron_lite.inference.trained import Trained
from megatron_lite.limits import TABLE_BYTES, making_room
from megatron_lite.messages import UserError
from megatron_lite.pipeline.executor import forward_only
from megatron_lite.tokenizer.base import UnencodableText
from megatron_lite.tokenizer.sizes import token_bytes
from megatron_lite.training.batches import Batches

HUB_WINDOW, COUNTED_AT_ONCE = 2048, 2**20


@dataclass(frozen=True)
class _Windows:
    """The stream as samples. The last is filled up with the label that has no loss."""

    tokens: np.ndarray
    length: int
    filler: int

    def __len__(self) -> int:
        return math.ceil((len(self.tokens) - 1) / self.length)

    def read(self, numbers: Iterable[int]) -> np.ndarray:
        at = np.add.outer(np.fromiter(numbers, int) * self.length, range(self.length + 1))
        rows = self.tokens.take(at, mode="clip").astype(np.int64)
        return np.where(at < len(self.tokens), rows, self.filler)


def score(trained: Trained, config: ScoringConfig) -> str:
    """The line that the tool prints."""
    tokenizer, context = trained.tokenizer, trained.architecture.max_position_embeddings
    length = config.seq_length or trained.flags.get("seq_length") or min(context, HUB_WINDOW)
    tokens, size = _read(config, trained)
    if len(tokens) < 2:
        part = f"the {config.part} split of " * bool(config.split)
        name = config.input or config.data_path
        raise UserError(f"{part}{name} has under two tokens; give more text")
    length = min(length, len(tokens) - 1)
    windows = _Windows(tokens, length, -1 if tokenizer.pad is None else tokenizer.pad)
    at_once, model = min(config.micro_batch_size, len(windows)), trained.model()
    packing = {key: value for key, value in trained.flags.items() if key.startswith("reset_")}
    run = TrainingConfig(seq_length=length, micro_batch_size=at_once, skip_train=True, **packing)
    batches = Batches(windows, run, tokenizer, model.groups)  # type: ignore[arg-type]
    nats = count = 0.0
    for first in trange(0, len(windows), at_once, unit="batch", leave=False, disable=None):
        microbatches, counted = batches.for_evaluation(first, at_once)
        nats, count = nats + float(forward_only(model, microbatches)), count + float(counted)
    loss = nats / max(count, 1)
    line = f"tokens: {int(count)} | loss: {loss:.6f} | perplexity: {np.exp(loss):.3f}"
    if not size:  # bare ids stand for no text
        return line
    return f"{line} | bytes: {size} | bits per byte: {nats / math.log(2) / size:.4f}"


def _read(config: ScoringConfig, trained: Trained) -> tuple[np.ndarray, int]:
    """The tokens, and the size in UTF-8 of the text that all but the first stand for."""
    tokenizer, end = trained.tokenizer, config.max_tokens and config.max_tokens + 1
    sizes = token_bytes(tokenizer)
    if config.input:
        text = read_text(config.input, "save it so, or give a dataset as --data-path", TABLE_BYTES)
        try:
            tokens = tokenizer.encode_array(text)
        except UnencodableText as error:
            raise UserError(f"--input {config.input}: {error}") from None
        if sizes.any() and (not end or end >= len(tokens)):
            return tokens, len(text.encode()) - int(sizes[tokens[:1]].sum())
    else:
        tokens = _tokens_of(config, trained, end)
    tokens = tokens[:end]
    check_tokens(tokens, str(config.input or config.data_path), tokenizer.vocab_size)
    parts = np.split(tokens[1:], range(COUNTED_AT_ONCE, len(tokens), COUNTED_AT_ONCE))
    return tokens, sum(int(sizes[part.astype(int)].sum()) for part in parts)


def _tokens_of(config: ScoringConfig, trained: Trained, end: int | None) -> np.ndarray:
    """A part of the dataset is cut just as training cuts it."""
    name, tokenizer, bounds = str(config.data_path), trained.tokenizer, _bounds(config, trained)
    if names_shards(name):
        length = trained.flags.get("seq_length") or config.seq_length or HUB_WINDOW
        shards = FlatSource(name, tokenizer.vocab_size, length, bool(bounds), config.token_bits)
        first, last, _ = cut(shards.lengths, bounds, config.part)
        start, stop = shards.place_of(first, 0), shards.place_of(last, 0)
        count = min(stop - start, end or stop)
        with making_room(name, 8 * count, "give --max-tokens"):
            return shards.span(start, count)
    dataset = IndexedSource(name, tokenizer)
    first, _, count = cut(dataset.lengths, bounds, config.part)
    start = int(dataset.lengths[:first].sum(dtype=np.int64))
    return dataset.file.map().view(dataset.dtype)[start : start + count]


def _bounds(config: ScoringConfig, trained: Trained) -> list[float] | None:
    if not config.split:
        return None
    if not config.shares and not trained.flags.keys() & {"data_path", "data_args_path"}:
        raise UserError(
            f"no run is known to have cut this model's data; give the shares too, as in --split "
            f"{config.part} {DEFAULT_SPLIT}"
        )
    return split_bounds(config.shares or trained.flags.get("split", DEFAULT_SPLIT))
