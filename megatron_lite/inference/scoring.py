"""A model's loss, perplexity and bits per byte on one stream of tokens.

The stream is cut into consecutive windows, so each token but the first is predicted once.
"""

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
class Score:
    """A model's summed cross-entropy on a text. As a string it is the line that the tool prints."""

    nats: float
    tokens: int  # that were predicted
    text_bytes: int  # that those stand for; 0 for bare ids

    def __str__(self) -> str:
        loss = self.nats / max(self.tokens, 1)
        line = f"tokens: {self.tokens} | loss: {loss:.6f} | perplexity: {np.exp(loss):.3f}"
        if not self.text_bytes:
            return line
        bits_per_byte = self.nats / math.log(2) / self.text_bytes
        return f"{line} | bytes: {self.text_bytes} | bits per byte: {bits_per_byte:.4f}"


@dataclass(frozen=True)
class _Windows:
    """A stream as samples of `length + 1` tokens, each of which begins where the last one ends."""

    tokens: np.ndarray
    length: int
    filler: int  # the label that has no loss, with which the last window is padded

    def __len__(self) -> int:
        return math.ceil((len(self.tokens) - 1) / self.length)

    def read(self, numbers: Iterable[int]) -> np.ndarray:
        starts = np.fromiter(numbers, int) * self.length
        places = np.add.outer(starts, range(self.length + 1))
        rows = self.tokens.take(places, mode="clip").astype(np.int64)
        return np.where(places < len(self.tokens), rows, self.filler)


def score(trained: Trained, stream: TokenStream, config: ScoringConfig) -> Score:
    """Load the model, and compute its loss on the stream, as validation would in training."""
    tokenizer = trained.tokenizer
    length = min(_window_length(trained, config), len(stream.tokens) - 1)
    filler = -1 if tokenizer.pad is None else tokenizer.pad
    windows = _Windows(stream.tokens, length, filler)
    batch_size = min(config.micro_batch_size, len(windows))

    model = trained.model()
    # Attention and positions are reset at the ends of documents, if they were in training.
    resets = {key: value for key, value in trained.flags.items() if key.startswith("reset_")}
    run = TrainingConfig(seq_length=length, micro_batch_size=batch_size, skip_train=True, **resets)
    batches = Batches(windows, run, tokenizer, model.groups)  # type: ignore[arg-type]

    say(f"scoring {stream.name}")
    nats = 0.0
    predicted = 0
    for first in trange(0, len(windows), batch_size, unit="batch", leave=False, disable=None):
        microbatches, count = batches.for_evaluation(first, batch_size)
        nats += float(forward_only(model, microbatches))
        predicted += int(count)
    return Score(nats, predicted, stream.text_bytes)


def _window_length(trained: Trained, config: ScoringConfig) -> int:
    """--seq-length, or else the run's, or else the model's context up to `HUB_WINDOW`."""
    if config.seq_length:
        return config.seq_length
    if trained.flags.get("seq_length"):
        return trained.flags["seq_length"]
    return min(trained.spec.context_length, HUB_WINDOW)
