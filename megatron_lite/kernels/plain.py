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
    sinks: Tensor | None = None,  # [heads]: one more logit in each softmax, which has no value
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

    scores = scores.where(is_visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand_as(scores[..., :1])], -1)
    weights = scores.softmax(-1)[..., :s]
    weights = hashed_dropout(weights, row_keys, dropout)
    return torch.einsum("bhij,jbhd->ibhd", weights, value)


def gated_delta_rule(
    q: Tensor,  # [s, b, groups, key size]
    k: Tensor,  # [s, b, groups, key size]
    v: Tensor,  # [s, b, heads, value size]
    log_decay: Tensor,  # [s, b, heads]
    beta: Tensor | None,  # [s, b, heads]: how much of the key's old value is replaced
    *,
    starts: Tensor | None = None,  # [s, b]: true where a document begins
    state: Tensor | None = None,  # [b, heads, key size, value size]
) -> tuple[Tensor, Tensor]:
    """Run the gated delta rule token by token. Returns the outputs and the last state.

    With no `beta`, values are only added to the state, and none is replaced.
    """
    _, batch, heads, value_size = v.shape
    q = q.repeat_interleave(heads // q.shape[2], 2)
    k = k.repeat_interleave(heads // k.shape[2], 2)
    decay = log_decay.exp()
    if starts is not None:
        decay = decay.masked_fill(starts.unsqueeze(2), 0)
    if state is None:
        state = decay.new_zeros(batch, heads, k.shape[3], value_size)

    outputs = []
    for t in range(len(v)):
        key = k[t].to(state.dtype).unsqueeze(3)  # a column
        written = v[t].to(state.dtype)
        state = decay[t, :, :, None, None] * state
        if beta is not None:
            written = beta[t].unsqueeze(2) * (written - (key * state).sum(2))
        state = state + key * written.unsqueeze(2)
        outputs.append((q[t].unsqueeze(3) * state).sum(2))
    return torch.stack(outputs).to(v.dtype), state


def gated_linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    *,
    starts: Tensor | None = None,
    state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Run linear attention with a decay for each head, Mamba-2's recurrence, token by token."""
    return gated_delta_rule(q, k, v, log_decay, None, starts=starts, state=state)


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
