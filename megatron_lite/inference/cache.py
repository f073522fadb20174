"""The key-value (KV) cache, with which generation computes each token only once.

It also holds whatever else a module keeps, such as a recurrent state. Keys and values can be cut
back to any earlier token, and a state cannot. So the cache of one sequence keeps snapshots of the
states, from which a chat can go on.
"""

import contextlib
from collections.abc import Mapping, Sequence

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
StateAxes = Mapping[tuple[int, str], int]  # the batch axis of each state, by its layer and name


class BatchCache:
    """Holds the keys, values and states of a batch, and attends for the tokens that follow.

    Sequences of uneven length end at the same column, after padding that attention does not see.
    No padding ever passes through a layer ahead of a token, so the states are those of each
    sequence alone.
    """

    def __init__(self, batch_size: int = 1) -> None:
        self.lengths = [0] * batch_size  # of each sequence, without its padding
        # By layer, and by call of `context.attend` within it: [2, b, groups, capacity, d] for keys
        # and values, or [1, ...] for MLA's latents, which serve as both.
        self._buffers: dict[tuple[int, int], Tensor] = {}
        # A pass works on copies of the states, so one that is interrupted spoils nothing.
        self.states: States = {}
        self._states_in_pass: States = {}
        self._masks: dict[tuple[int, int, int], Tensor | None] = {}  # of this pass

    @property
    def length(self) -> int:
        """The length of the longest sequence."""
        return max(self.lengths)

    @staticmethod
    def joined(caches: Sequence["BatchCache"], axes: StateAxes, room: int = 0) -> "BatchCache":
        """Copy several caches into one batch, which has `room` for further tokens."""
        batch = BatchCache()
        batch.lengths = [length for cache in caches for length in cache.lengths]
        end = batch.length
        for key, like in caches[0]._buffers.items():
            kinds, _, groups, _, size = like.shape
            buffer = like.new_zeros(kinds, len(batch.lengths), groups, end + room, size)
            parts = buffer.split([len(cache.lengths) for cache in caches], 1)
            for part, cache in zip(parts, caches, strict=True):
                cached = cache._buffers[key][:, :, :, : cache.length]
                part[:, :, :, end - cache.length : end] = cached
            batch._buffers[key] = buffer
        for (layer, name), axis in axes.items():
            states = [cache.states[layer][name] for cache in caches]
            batch.states.setdefault(layer, {})[name] = torch.cat(states, axis)
        return batch

    @torch.inference_mode()
    def selected(self, rows: Sequence[int], axes: StateAxes) -> "BatchCache":
        """Copy some of the sequences into a batch of their own."""
        batch = BatchCache()
        batch.lengths = [self.lengths[row] for row in rows]
        padding = self.length - batch.length  # which all of them have
        for key, buffer in self._buffers.items():
            batch._buffers[key] = torch.stack([buffer[:, row, :, padding:] for row in rows], 1)
        for (layer, name), axis in axes.items():
            states = self.states[layer][name].unbind(axis)
            batch.states.setdefault(layer, {})[name] = torch.stack([states[n] for n in rows], axis)
        return batch

    def truncated(self, row: int, length: int) -> "BatchCache":
        """A view of the first tokens of one sequence, in a batch with no padding and no states."""
        cache = BatchCache()
        cache.lengths = [length]
        cache._buffers = {key: buffer[:, row : row + 1] for key, buffer in self._buffers.items()}
        return cache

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
        start = self.length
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
        mask = self._mask(len(q), keys.shape[2], span, q.device)
        if sinks is not None:
            return _attend_with_sinks(queries, keys, values, mask, sinks).permute(2, 0, 1, 3)
        if len(q) == 1:  # a group's heads pass as its queries, so its keys are read only once
            queries = q.reshape(*keys.shape[:2], -1, q.shape[3])
        elif v is None:  # no fused kernel does GQA with heads as large as a latent
            keys = keys.expand(-1, queries.shape[1], -1, -1)
            values = keys
        with sdpa_kernel(WITHOUT_CUDNN) if q.is_cuda else contextlib.nullcontext():
            y = F.scaled_dot_product_attention(
                queries, keys, values, mask, is_causal=start == 0 and len(q) > 1, enable_gqa=True
            )
        if len(q) == 1:
            return y.reshape(*q.shape[:3], -1)
        return y.permute(2, 0, 1, 3)

    def state_of(self, layer: int) -> dict[str, Tensor]:
        """What a layer keeps besides keys and values, for one pass to replace its tensors."""
        if layer not in self._states_in_pass:
            self._states_in_pass[layer] = dict(self.states.get(layer, {}))
        return self._states_in_pass[layer]

    def begin_pass(self) -> None:
        """Forget what belonged to the last pass, which may have been interrupted."""
        self._states_in_pass = {}
        self._masks = {}

    def advance(self, rows: Sequence[Sequence[int]]) -> None:
        """Count each sequence's new tokens as cached, once all layers have run on them."""
        self.lengths = [length + len(row) for length, row in zip(self.lengths, rows, strict=True)]
        self.states = self._states_in_pass

    def _mask(self, queries: int, keys: int, window: int, device: torch.device) -> Tensor | None:
        """Which of the last keys each new token sees, as [b or 1, 1, queries, keys].

        None stands for a plain causal mask.
        """
        is_padded = min(self.lengths) + queries < keys
        if not is_padded and (self.length == 0 or queries == 1):
            return None
        if (queries, keys, window) not in self._masks:
            cached = keys - queries
            causal = torch.ones(1, 1, queries, keys, dtype=torch.bool, device=device).tril(cached)
            mask = causal.triu(cached + 1 - window)
            if is_padded:
                first_keys = cached - torch.tensor(self.lengths, device=device).view(-1, 1, 1, 1)
                mask = mask & (torch.arange(keys, device=device) >= first_keys)
            self._masks[queries, keys, window] = mask
        return self._masks[queries, keys, window]

    def _append(self, layer: int, call: int, k: Tensor, v: Tensor | None) -> Tensor:
        """Write keys and values after the cached ones, and return the buffer that holds all."""
        new = torch.stack([k] if v is None else [k, v]).permute(0, 2, 3, 1, 4)
        start = self.length
        end = start + len(k)
        if start == 0:
            self._buffers[layer, call] = new
            return new
        buffer = self._with_room(layer, call, end)
        buffer[:, :, :, start:end] = new
        return buffer

    def _with_room(self, layer: int, call: int, capacity: int) -> Tensor:
        """Return a buffer, grown if need be to hold this many tokens of each sequence."""
        old = self._buffers[layer, call]
        kinds, batch, groups, old_capacity, size = old.shape
        if old_capacity >= capacity:
            return old
        capacity = max(capacity, 2 * old_capacity)  # doubling keeps the copies rare
        buffer = old.new_empty(kinds, batch, groups, capacity, size)
        buffer[:, :, :, :old_capacity] = old
        self._buffers[layer, call] = buffer
        return buffer


class KeyValueCache(BatchCache):
    """The cache of one sequence, which knows its `tokens` and can go back to a prefix of them."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens: list[int] = []
        self._snapshots: dict[int, States] = {}  # by the number of tokens that they follow

    def advance(self, rows: Sequence[Sequence[int]]) -> None:
        super().advance(rows)
        (tokens,) = rows
        self.tokens += tokens
        if len(tokens) > 1:  # the end of a prompt
            self._take_snapshot()

    def rewind(self, tokens: list[int]) -> int:
        """Keep at most the prefix that the cached tokens share with `tokens`, and give its length.

        If layers keep states, only as much of the prefix stays as a snapshot covers.
        """
        shared = common_length(self.tokens, tokens)
        kept = shared
        if shared < self.length and any(self.states.values()):
            self._snapshots = {n: states for n, states in self._snapshots.items() if n <= shared}
            kept = max(self._snapshots, default=0)
            self.states = self._snapshots.get(kept, {})
        self.tokens = tokens[:kept]
        self.lengths = [kept]
        self._take_snapshot()
        return shared

    def _take_snapshot(self) -> None:
        self._snapshots[self.length] = self.states
        latest = sorted(self._snapshots)[-SNAPSHOTS:]
        self._snapshots = {length: self._snapshots[length] for length in latest}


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
            scores = scores.where(mask[:, :, rows], -torch.inf)
        log_sum_exp = scores.logsumexp(3, keepdim=True).logaddexp(sinks.float().view(-1, 1, 1))
        weights = (scores - log_sum_exp).exp().to(values.dtype)
        y = weights.view(*by_group.shape[:3], -1) @ values
        outputs.append(y.view(b, heads, -1, values.shape[3]))
    return torch.cat(outputs, 2)
