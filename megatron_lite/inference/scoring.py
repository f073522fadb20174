"""A model's loss on one stream of tokens. Each but the first is predicted once, in its window."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from tqdm import trange

from megatron_lite.arguments.flags.run import TrainingConfig
from megatron_lite.inference.flags import ScoringConfig
from megatron_lite.inference.streams import HUB_WINDOW, TokenStream
from megatron_lite.inference.trained import Trained
from megatron_lite.messages import say
from megatron_lite.step.executor import forward_only
from megatron_lite.training.batches import Batches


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


def score(trained: Trained, stream: TokenStream, config: ScoringConfig) -> str:
    """The line that the tool prints."""
    tokenizer, context = trained.tokenizer, trained.architecture.max_position_embeddings
    length = config.seq_length or trained.flags.get("seq_length") or min(context, HUB_WINDOW)
    tokens = stream.tokens
    length = min(length, len(tokens) - 1)
    windows = _Windows(tokens, length, -1 if tokenizer.pad is None else tokenizer.pad)
    at_once, model = min(config.micro_batch_size, len(windows)), trained.model()
    packing = {key: value for key, value in trained.flags.items() if key.startswith("reset_")}
    run = TrainingConfig(seq_length=length, micro_batch_size=at_once, skip_train=True, **packing)
    batches = Batches(windows, run, tokenizer, model.groups)  # type: ignore[arg-type]
    say(f"scoring {stream.name}")
    nats = count = 0.0
    for first in trange(0, len(windows), at_once, unit="batch", leave=False, disable=None):
        microbatches, counted = batches.for_evaluation(first, at_once)
        nats, count = nats + float(forward_only(model, microbatches)), count + float(counted)
    loss = nats / max(count, 1)
    line = f"tokens: {int(count)} | loss: {loss:.6f} | perplexity: {np.exp(loss):.3f}"
    size = stream.size
    if not size:  # bare ids stand for no text
        return line
    return f"{line} | bytes: {size} | bits per byte: {nats / math.log(2) / size:.4f}"
