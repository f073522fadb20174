"""Choosing the next token from its logits: greedily, or with temperature, top-k, top-p and min-p.

Top-p: Holtzman et al., "The Curious Case of Neural Text Degeneration" (2019),
https://arxiv.org/abs/1904.09751
Min-p: Nguyen et al., "Turning Up the Heat" (2024), https://arxiv.org/abs/2407.01082
The repetition penalty: Keskar et al., "CTRL" (2019), https://arxiv.org/abs/1909.05858
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_lite.inference.flags import GenerationConfig
from megatron_lite.messages import UserError


def penalised(logits: Tensor, earlier: Sequence[int], penalty: float) -> Tensor:
    """Weaken the logits [vocabulary] of the `earlier` tokens, as transformers does."""
    if penalty == 1:
        return logits
    tokens = torch.tensor([token for token in set(earlier) if token < len(logits)]).long()
    seen = logits[tokens]
    return logits.index_put((tokens,), torch.where(seen < 0, seen * penalty, seen / penalty))


def draw(logits: Tensor, config: GenerationConfig, generator: torch.Generator) -> int:
    """Sample one token from fp32 logits [vocabulary] on the CPU. A temperature of 0 is greedy."""
    values = logits.numpy()
    likeliest = int(values.argmax())  # a NaN, if there is one; torch's takes ten times as long
    top = float(values[likeliest])
    if not math.isfinite(top):
        raise UserError("the logits are not finite; try --dtype fp32, or an earlier --ckpt-step")
    if config.temperature == 0:
        return likeliest

    tokens = torch.arange(len(logits))
    if 0 < config.top_k < len(logits):
        logits, tokens = logits.topk(config.top_k)
    # Less the maximum first, or a tiny temperature would overflow.
    weights = ((logits.double() - top) / config.temperature).exp()  # the likeliest has 1
    if config.top_p < 1:
        kept = _nucleus(weights / weights.sum(), config.top_p)
        weights = weights[kept]
        tokens = tokens[kept]
    if config.min_p:
        weights = weights * (weights >= config.min_p)

    bounds = weights.cumsum(0)
    point = torch.rand((), dtype=torch.float64, generator=generator) * bounds[-1]
    return int(tokens[torch.searchsorted(bounds, point, right=True)])


def _nucleus(probabilities: Tensor, top_p: float) -> Tensor:
    """The places of the fewest likeliest tokens whose probabilities add up to `top_p`."""
    # All tokens under this bound hold less than 1 - p together, so they need no sorting.
    bound = (1 - top_p) / len(probabilities)
    candidates = (probabilities >= bound).nonzero().flatten()
    ordered, order = probabilities[candidates].sort(descending=True, stable=True)
    mass_of_likelier = ordered.cumsum(0) - ordered
    return candidates[order[mass_of_likelier < top_p]]
