"""The key-value (KV) cache, with which generation computes each token only once.

It also holds the states of recurrent layers. Keys and values can be cut back to any earlier token,
and a state cannot. So the cache keeps snapshots of the states, from which a chat can go on.
"""

import contextlib
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from megatron_lite.kernels.attention import attend
from megatron_lite.tokenizer.chat import common_length

# cuDNN would make a new plan for each length of the keys.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
QUERIES_AT_ONCE = 256  # with sinks, which need the scores in memory
SNAPSHOTS = 4  # the latest that are kept

States = dict[int, dict[str, Tensor]]  # by layer, and by a name within it


class KeyValueCache:
    """Holds the keys and values of `tokens`, and computes attention for the tokens that follow."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        # By layer, and by call of `context.attend` within it: [2, b, groups, capacity, d] for keys
        # and values, or [1, ...] for MLA's latents, which serve as both.
        self._buffers: dict[tuple[int, int], Tensor] = {}
        # These follow `tokens`. A pass works on copies, so one that is interrupted spoils nothing.
        self._states: States = {}
        self._states_in_pass: States = {}
        self._snapshots: dict[int, States] = {}  # by the number of tokens that they follow

    @property
    def length(self) -> int:
        return len(self.tokens)

    def attend(
        self,
        layer: int,
        call: int,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        window: int,
        sinks: Tensor | None,
    ) -> Tensor:
        """Store the new tokens' keys and values, and attend to those and to the cached ones.

        Takes and gives [s, b, heads, d]. With no `v`, the keys are the values too. A `window` of 0
        sees all earlier tokens.
        """
        start = len(self.tokens)
        end = start + len(q)
        buffer = self._append(layer, call, k, v)
        # Training's kernels need no dense mask for a window, and no scores in memory for sinks.
        if start == 0 and (0 < window < len(q) or sinks is not None):
            return attend(q, k, k if v is None else v, window=window, sinks=sinks)

        span = window or end
        visible = buffer[:, :, :, max(0, start + 1 - span) : end]
        keys = visible[0]  # [b, groups, s, d]
        values = visible[-1]
        queries = q.permute(1, 2, 0, 3)
        mask = None
        if start > 0 and len(q) > 1:
            mask = _mask_after_cached_tokens(len(q), keys.shape[2], span, q.device)
        if sinks is not None:
            return _attend_with_sinks(queries, keys, values, mask, sinks).permute(2, 0, 1, 3)
        if v is None:  # no fused kernel does GQA with heads as large as a latent
            keys = keys.expand(-1, queries.shape[1], -1, -1)
            values = keys
        with sdpa_kernel(WITHOUT_CUDNN) if q.is_cuda else contextlib.nullcontext():
            y = F.scaled_dot_product_attention(
                queries, keys, values, mask, is_causal=start == 0, enable_gqa=True
            )
        return y.permute(2, 0, 1, 3)

    def state_of(self, layer: int) -> dict[str, Tensor]:
        """What a layer keeps besides keys and values, for one pass to replace its tensors."""
        self._states_in_pass[layer] = dict(self._states.get(layer, {}))
        return self._states_in_pass[layer]

    def advance(self, tokens: Sequence[int]) -> None:
        """Count `tokens` as cached, once all layers have run on them."""
        self.tokens += tokens
        self._states = self._states_in_pass
        self._states_in_pass = {}
        if len(tokens) > 1:  # the end of a prompt
            self._take_snapshot()

    def rewind(self, tokens: list[int]) -> int:
        """Keep at most the prefix that the cached tokens share with `tokens`, and give its length.

        If layers keep states, only as much of the prefix stays as a snapshot covers.
        """
        shared = common_length(self.tokens, tokens)
        kept = shared
        if shared < self.length and any(self._states.values()):
            self._snapshots = {n: states for n, states in self._snapshots.items() if n <= shared}
            kept = max(self._snapshots, default=0)
            self._states = self._snapshots.get(kept, {})
        self.tokens = tokens[:kept]
        self._take_snapshot()
        return shared

    def _take_snapshot(self) -> None:
        self._snapshots[self.length] = self._states
        latest = sorted(self._snapshots)[-SNAPSHOTS:]
        self._snapshots = {length: self._snapshots[length] for length in latest}

    def _append(self, layer: int, call: int, k: Tensor, v: Tensor | None) -> Tensor:
        """Write keys and values after the cached ones, and return the buffer that holds all."""
        new = torch.stack([k] if v is None else [k, v]).permute(0, 2, 3, 1, 4)
        start = len(self.tokens)
        end = start + len(k)
        if start == 0:
            buffer = new
        else:
            buffer = self._buffers[layer, call]
            while end > buffer.shape[3]:  # doubling keeps the copies rare
                buffer = torch.cat([buffer, torch.empty_like(buffer)], 3)
            buffer[:, :, :, start:end] = new
        self._buffers[layer, call] = buffer
        return buffer


def _attend_with_sinks(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, sinks: Tensor
) -> Tensor:
    """Attend on [b, heads or groups, s, d], with one more logit in each of a head's softmaxes."""
    b, heads, length, d = queries.shape
    outputs = []
    for start in range(0, length, QUERIES_AT_ONCE):
        rows = slice(start, start + QUERIES_AT_ONCE)
        # The heads of a group go through one matmul, so its keys and values are not copied.
        by_group = (queries[:, :, rows] * d**-0.5).reshape(b, keys.shape[1], -1, d)
        scores = (by_group @ keys.mT).view(b, heads, -1, keys.shape[2]).float()
        if mask is not None:
            scores = scores.where(mask[rows], -torch.inf)
        log_sum_exp = scores.logsumexp(3, keepdim=True).logaddexp(sinks.float().view(-1, 1, 1))
        weights = (scores - log_sum_exp).exp().to(values.dtype)
        y = weights.view(*by_group.shape[:3], -1) @ values
        outputs.append(y.view(b, heads, -1, values.shape[3]))
    return torch.cat(outputs, 2)


def _mask_after_cached_tokens(queries: int, keys: int, window: int, device: torch.device) -> Tensor:
    """Make the causal mask [queries, keys] for queries whose own keys are the last ones."""
    cached = keys - queries
    causal = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(cached)
    return causal.triu(cached + 1 - window)
