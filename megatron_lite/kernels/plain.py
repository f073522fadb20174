"""What each kernel computes, in plain PyTorch. Training never calls these; the tests do."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels.dropout import dropout as hashed_dropout


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return x @ weight.T + (0 if bias is None else bias)


def grouped_linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    experts = (torch.arange(len(x), device=x.device).unsqueeze(1) >= ends).sum(1)
    return torch.einsum("ti,toi->to", x, weight[experts])


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    document_starts: Tensor | None = None,
    row_keys: Tensor | None = None,
    dropout: float = 0.0,
    window: int = 0,
) -> Tensor:
    s, _, heads, d = query.shape
    key, value = (x.repeat_interleave(heads // x.shape[2], 2) for x in (key, value))
    scores = torch.einsum("ibhd,jbhd->bhij", query, key) / d**0.5
    positions = torch.arange(s, device=query.device)
    seen = (positions <= positions[:, None]) & (positions > positions[:, None] - (window or s))
    if document_starts is not None:
        seen = seen & (positions >= document_starts[:, None, :, None])
    weights = hashed_dropout(scores.where(seen, -torch.inf).softmax(-1), row_keys, dropout)
    return torch.einsum("bhij,jbhd->ibhd", weights, value)


def output_loss(
    hidden: Tensor, weight: Tensor, labels: Tensor, token_weights: Tensor, cap: float = 0.0
) -> tuple[Tensor, Tensor]:
    """The cross-entropy, and the z-loss."""
    logits = (hidden @ weight.T).flatten(0, 1)
    logits = cap * (logits / cap).tanh() if cap else logits
    losses = F.cross_entropy(logits, labels.flatten(), reduction="none")
    weights = token_weights.flatten()
    return (losses * weights).sum(), (logits.logsumexp(1).square() * weights).sum()
