"""Embeddings of what comes before a token: its bigram, and what followed its n-grams earlier.

Both give a model at its first step what attention would take many steps to learn.

Svenstrup et al., "Hash Embeddings" (2017), https://arxiv.org/abs/1709.03933
Olsson et al., "In-context Learning and Induction Heads" (2022), https://arxiv.org/abs/2209.11895
Akyürek et al., "In-Context Language Learning" (2024), https://arxiv.org/abs/2401.12973
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.model.layer import LayerConfig
from megatron_lite.model.table import Table

NO_TOKEN = -1  # stands before the start of a sequence or of a document
LONGEST_MATCH = 4  # in tokens
INITIAL_GAIN = 0.5  # of a guess, beside the token's own embedding

# A checkpoint's rows depend on these two, so they never change.
BIGRAM_MULTIPLIER = 1_000_003  # a prime
NGRAM_MULTIPLIER = 6_364_136_223_846_793_005  # Knuth's, for arithmetic modulo 2^64


class Guesses(NamedTuple):
    """For each position, a guess at the next token from the text so far. Both are [s, b]."""

    tokens: Tensor  # what followed the latest of the longest earlier matches; 0 if there is none
    match_lengths: Tensor  # from 0 to `LONGEST_MATCH`


class InductionEmbedding(nn.Module):
    """Adds a guess at the next token to the stream, trusted by the length of its match.

    The guess enters as that token's row of the output layer, so that it raises the token's logit
    from the first step on.
    """

    def __init__(self, layer: LayerConfig) -> None:
        super().__init__()
        width = layer.model.hidden_size
        self.gain = Table(layer, width, rows=LONGEST_MATCH + 1, std=0.0)  # less `INITIAL_GAIN`
        self.bias = Table(layer, width, rows=LONGEST_MATCH + 1, std=0.0)

    def forward(self, output_rows: Tensor, match_lengths: Tensor) -> Tensor:
        directions = F.rms_norm(output_rows.float(), output_rows.shape[-1:], eps=1e-10)
        has_match = (match_lengths > 0).unsqueeze(-1)
        gain = (INITIAL_GAIN + self.gain(match_lengths)) * has_match
        return gain * directions.to(output_rows.dtype) + self.bias(match_lengths)


def bigram_rows(tokens: Tensor, starts: Tensor | None, rows: int) -> Tensor:
    """Hash each of tokens [s, b] and the one before it to a row of a table.

    `starts` [s, b] is where each token's document begins, or None if a sequence is one document.
    """
    return (_earlier(tokens, starts, 1) * BIGRAM_MULTIPLIER + tokens) % rows


def guess_next_tokens(tokens: Tensor, starts: Tensor | None) -> Guesses:
    """Find where the last tokens up to each position occurred before, and what followed there.

    This takes one sort, and no shape depends on the data. `starts` is as for `bigram_rows`.
    """
    key = torch.zeros_like(tokens) if starts is None else starts.long() * NGRAM_MULTIPLIER
    keys = []
    for distance in range(LONGEST_MATCH):
        key = (key + _earlier(tokens, starts, distance)) * NGRAM_MULTIPLIER
        keys.append(key)
    matches = _previous_occurrences(torch.stack(keys))  # [LONGEST_MATCH, s, b]

    # Where an n-gram has occurred before, so have all its shorter endings.
    lengths = (matches >= 0).sum(0)
    longest = matches.gather(0, (lengths - 1).clamp(min=0).unsqueeze(0)).squeeze(0)
    followers = tokens.gather(0, longest + 1)
    return Guesses(followers.masked_fill(lengths == 0, 0), lengths)


def _earlier(tokens: Tensor, starts: Tensor | None, distance: int) -> Tensor:
    """The token that stands `distance` before each in its document, or else `NO_TOKEN`."""
    shifted = F.pad(tokens, (0, 0, distance, 0), value=NO_TOKEN)[: len(tokens)]
    if starts is None:
        return shifted
    places = torch.arange(len(tokens), device=tokens.device).unsqueeze(1)
    return shifted.masked_fill(places - distance < starts, NO_TOKEN)


def _previous_occurrences(keys: Tensor) -> Tensor:
    """For each of keys [n, s, b], the latest earlier position with an equal key, or else -1."""
    # A stable sort puts equal keys side by side, in the order of their positions.
    sorted_keys, positions = keys.sort(dim=1, stable=True)
    repeats = sorted_keys[:, 1:] == sorted_keys[:, :-1]
    previous = positions[:, :-1].masked_fill(~repeats, -1)
    return torch.full_like(positions, -1).scatter(1, positions[:, 1:], previous)
