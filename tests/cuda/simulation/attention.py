"""What torch's fused attention operators compute: flash, memory-efficient and cuDNN's.

They differ in their arguments' names and layouts. Backward draws the dropout masks again, from the
seed that forward left in its results, and checks that the saved output is still there.
"""

from itertools import pairwise

import torch

CAUSAL = 1  # among the efficient kernel's kinds of mask


def compute(operator, given):
    """In the order of the operator's results, with None for those that nothing reads."""
    given = vars(given)
    is_backward = "backward" in operator._opname
    seed = torch.default_generator.initial_seed() % 2**62
    if is_backward and given["dropout_p"]:
        saved = _first(given, "rng_state", "philox_seed")
        seed = int(saved.view(torch.int64).flatten()[0])
    generator = torch.Generator().manual_seed(seed)
    names = "query", "key", "value"
    inputs = [given[name] for name in names]
    output = torch.full((*inputs[0].shape[:-1], inputs[2].shape[-1]), torch.nan)
    grads = [torch.full(x.shape, torch.nan) for x in inputs]
    for part in _sequences(operator._opname, given):
        sequence = _Sequence(*map(part, inputs), given, generator)
        part(output).copy_(sequence.output)
        if is_backward:
            grad_output = part(_first(given, "grad_out", "grad_out_"))
            for grad, term in zip(grads, sequence.backward(grad_output), strict=True):
                part(grad).copy_(term)
    if is_backward:
        is_kept = torch.allclose(given["out"], output, atol=2e-2, rtol=2e-2, equal_nan=True)
        assert is_kept, "attention's saved output has been overwritten"
        return grads
    seeds = {"rng_state": torch.tensor(seed), "philox_seed": torch.tensor(seed)}
    others = [result.name for result in operator._schema.returns[1:]]
    return [output, *(seeds.get(name) if given["dropout_p"] else None for name in others)]


def _first(given, *names):
    return next((given[name] for name in names if given.get(name) is not None), None)


def _sequences(name, given):
    """For each sequence, a function from any of the operator's tensors to its [heads, s, d]."""
    bounds = _first(given, "cum_seq_q", "cu_seqlens_q")
    if bounds is None or not bounds.numel():
        samples = range(len(given["query"]))
        if name.startswith(("_scaled_dot_product", "_cudnn")):
            return [lambda x, n=n: x[n] for n in samples]
        return [lambda x, n=n: x[n].transpose(0, 1) for n in samples]
    lengths = bounds.diff()
    longest = _first(given, "max_q", "max_seqlen_q")
    assert bounds[0] == 0 and bounds[-1] <= given["query"].shape[-3], f"bad bounds: {bounds}"
    assert lengths.min() >= 0 and lengths.max() <= longest, f"{bounds} do not fit {longest}"
    documents = [slice(start, stop) for start, stop in pairwise(bounds.tolist()) if start < stop]
    return [lambda x, rows=rows: x.flatten(0, -3)[rows].transpose(0, 1) for rows in documents]


class _Sequence:
    """The attention of one sequence, on [heads or groups, s, d]."""

    def __init__(self, query, key, value, given, generator):
        self.groups = len(key)
        self.query = query
        self.key = key.repeat_interleave(len(query) // len(key), 0)
        self.value = value.repeat_interleave(len(query) // len(value), 0)
        self.scale = given["scale"] or query.shape[-1] ** -0.5
        scores = (query * self.scale) @ self.key.mT
        self.weights = scores.masked_fill_(~_seen(scores, given), -torch.inf).softmax(-1)
        self.dropped = self.weights
        if rate := given["dropout_p"]:
            is_kept = torch.rand(scores.shape, generator=generator) >= rate
            self.dropped = (self.weights * is_kept).div_(1 - rate)
        self.output = self.dropped @ self.value

    def backward(self, grad):
        terms = (grad @ self.value.mT).mul_(self.dropped)
        grad_scores = terms.addcmul_(self.weights, terms.sum(-1, keepdim=True), value=-1)
        grad_query = grad_scores @ self.key * self.scale
        grad_key = grad_scores.mT @ self.query * self.scale
        grad_value = self.dropped.mT @ grad
        return grad_query, self._by_group(grad_key), self._by_group(grad_value)

    def _by_group(self, x):
        return x.unflatten(0, (self.groups, -1)).sum(1)


def _seen(scores, given):
    """[queries, keys]"""
    distances = torch.arange(scores.shape[1]).unsqueeze(1) - torch.arange(scores.shape[2])
    seen = torch.ones_like(distances, dtype=torch.bool)
    if given.get("is_causal") or given.get("custom_mask_type") == CAUSAL:
        seen &= distances >= 0
    window = given.get("window_size_left")
    if window is not None and window >= 0:
        seen &= distances <= window
    assert _first(given, "attn_bias", "bias") is None, "masks as tensors are not simulated"
    return seen
