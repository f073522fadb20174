"""What each kernel computes, in plain PyTorch. Training never calls these; the tests do."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels.dropout import dropout as hashed_dropout


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute x @ weight.T + bias."""
    y = x @ weight.T
    if bias is None:
        return y
    return y + bias


def grouped_linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """Multiply each row by its expert's weight, where expert i's rows end at offset `ends[i]`."""
    rows = torch.arange(len(x), device=x.device)
    expert_of_row = (rows.unsqueeze(1) >= ends).sum(1)
    return torch.einsum("ti,toi->to", x, weight[expert_of_row])


def attend(
    query: Tensor,  # [s, b, heads, d]
    key: Tensor,  # [s, b, groups, d]
    value: Tensor,  # [s, b, groups, value's d]
    document_starts: Tensor | None = None,  # [b, s]: where each token's document starts
    row_keys: Tensor | None = None,  # [b, heads, s]: dropout's keys
    dropout: float = 0.0,
    window: int = 0,
) -> Tensor:
    """Compute causal grouped-query attention (GQA), with the whole matrix of scores."""
    s, _, heads, d = query.shape
    key = key.repeat_interleave(heads // key.shape[2], 2)
    value = value.repeat_interleave(heads // value.shape[2], 2)
    scores = torch.einsum("ibhd,jbhd->bhij", query, key) / d**0.5

    key_positions = torch.arange(s, device=query.device)
    query_positions = key_positions[:, None]
    is_visible = key_positions <= query_positions
    if window:
        is_visible = is_visible & (key_positions > query_positions - window)
    if document_starts is not None:
        is_visible = is_visible & (key_positions >= document_starts[:, None, :, None])

    weights = scores.where(is_visible, -torch.inf).softmax(-1)
    weights = hashed_dropout(weights, row_keys, dropout)
    return torch.einsum("bhij,jbhd->ibhd", weights, value)


def output_loss(
    hidden: Tensor, weight: Tensor, labels: Tensor, token_weights: Tensor, cap: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Project `hidden` to logits, and return the weighted sums of cross-entropy and of z-loss."""
    logits = (hidden @ weight.T).flatten(0, 1)
    if cap:
        logits = cap * (logits / cap).tanh()
    cross_entropy = F.cross_entropy(logits, labels.flatten(), reduction="none")
    z_loss = logits.logsumexp(1).square()
    weights = token_weights.flatten()
    return (cross_entropy * weights).sum(), (z_loss * weights).sum()
