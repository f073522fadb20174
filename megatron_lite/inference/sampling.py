"""Choosing the next token from its logits: greedily, or with temperature, top-k and top-p.

Top-p: Holtzman et al., "The Curious Case of Neural Text Degeneration" (2019),
https://arxiv.org/abs/1904.09751
"""

import torch
from torch import Tensor

from megatron_lite.inference.flags import GenerationConfig
from megatron_lite.messages import UserError


def draw(logits: Tensor, config: GenerationConfig, generator: torch.Generator) -> int:
    """Sample one token from logits [vocabulary]. A temperature of 0 takes the likeliest."""
    logits = logits.cpu()  # so that a seed means the same on every device
    if not logits.isfinite().all():
        raise UserError("the logits are not finite; try --dtype fp32, or an earlier --ckpt-step")
    if config.temperature == 0:
        return int(logits.argmax())

    logits = logits.double()
    tokens = torch.arange(len(logits))
    if config.top_k or config.top_p < 1:  # top-p needs them sorted, even if all are kept
        count = min(config.top_k or len(logits), len(logits))
        logits, tokens = logits.topk(count)
    # Less the maximum first, or a tiny temperature would overflow.
    probabilities = ((logits - logits.max()) / config.temperature).softmax(0)
    if config.top_p < 1:
        mass_of_likelier = probabilities.cumsum(0) - probabilities
        probabilities = probabilities[mass_of_likelier < config.top_p]
    return int(tokens[torch.multinomial(probabilities, 1, generator=generator)])
