"""What torch's fused attention operators compute: flash, memory-efficient and cuDNN's.

They differ in their arguments' names and layouts. Backward draws the dropout masks again, from the
seed that forward left in its results, and checks that the saved output is still there. As a real
kernel does, it takes the weights from the log-sum-exp that it is given, which may hold a sink.
"""

from itertools import pairwise

import numpy as np
import torch

CAUSAL = 1  # among the efficient kernel's kinds of mask
QUERIES_AT_ONCE = 48  # so that their scores stay in the cache


def compute(operator, given):
    """In the order of the operator's results, with None for those that nothing reads."""
    given = vars(given)
    is_backward = "backward" in operator._opname
    seed = torch.default_generator.initial_seed() % 2**62
    if is_backward and given["dropout_p"]:
        saved = _first(given, "rng_state", "philox_seed")
        seed = int(saved.view(torch.int64).flatten()[0])
    generator = np.random.default_rng(seed)
    names = "query", "key", "value"
    inputs = [given[name] for name in names]
    output = torch.full((*inputs[0].shape[:-1], inputs[2].shape[-1]), torch.nan)
    if not (given.get("is_causal") or given.get("custom_mask_type") == CAUSAL):
        assert not is_backward and not given["dropout_p"], "only generation is not causal"
        for part in _sequences(operator._opname, given):
            part(output).copy_(_attend_to_cache(part, given))
        return [output] + [None] * (len(operator._schema.returns) - 1)
    grads = [torch.full(x.shape, torch.nan) for x in inputs]
    log_sums, by_query = _log_sums(operator._opname, given, output)
    has_log_sums = is_backward and log_sums is not None
    for part in _sequences(operator._opname, given):
        grad_output = part(_first(given, "grad_out", "grad_out_")) if is_backward else None
        saved_sums = part(by_query) if has_log_sums else None
        own_sums, *results = _attend(*map(part, inputs), grad_output, saved_sums, given, generator)
        if not is_backward:
            part(by_query).copy_(own_sums)
        for target, result in zip([output, *grads], results, strict=True):
            part(target).copy_(result)
    if is_backward:
        is_kept = torch.allclose(given["out"], output, atol=2e-2, rtol=2e-2, equal_nan=True)
        assert is_kept, "attention's saved output has been overwritten"
        return grads
    if not given.get("compute_log_sumexp", True):  # with no gradient to come
        log_sums = None
    seeds = {"rng_state": torch.tensor(seed), "philox_seed": torch.tensor(seed)}
    others = [result.name for result in operator._schema.returns[2:]]
    return [output, log_sums, *(seeds.get(name) if given["dropout_p"] else None for name in others)]


def _log_sums(name, given, output):
    """The log-sum-exp in the operator's layout, and a view of it that lies as the output does."""
    log_sums = given.get("logsumexp")
    by_query = torch.full((*output.shape[:-1], 1), torch.nan)
    if name.startswith("_efficient"):  # whose layout, by document, only its own backward reads
        return None, by_query
    if name.startswith("_scaled_dot_product_flash"):  # which only generation calls
        return None, by_query
    if "efficient" in name:  # [b, heads, s], padded to a multiple of 32
        b, heads, s, _ = output.shape
        if log_sums is None:
            log_sums = torch.full((b, heads, s + -s % 32), torch.inf)
        return log_sums, log_sums[..., :s].unsqueeze(3)
    if "cudnn" in name and output.dim() == 4:
        log_sums = by_query if log_sums is None else log_sums
        return log_sums, log_sums
    if log_sums is None:  # [b, heads, s], or [heads, tokens]
        log_sums = by_query.squeeze(-1).mT
    return log_sums, log_sums.mT.unsqueeze(-1)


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


def _attend(query, key, value, grad_output, saved_sums, given, generator):
    """One sequence's log-sum-exp, output and gradients, on [heads or groups, s, d]."""
    assert _first(given, "attn_bias", "bias") is None, "a causal call has no mask as a tensor"
    groups, scale = len(key), given["scale"] or query.shape[-1] ** -0.5
    key, value = (x.repeat_interleave(len(query) // groups, 0) for x in (key, value))
    output = torch.empty(*query.shape[:2], value.shape[2])
    log_sums = torch.empty(*query.shape[:2], 1)
    grad_query, grad_key, grad_value = (torch.zeros(x.shape) for x in (query, key, value))
    for start in range(0, query.shape[1], QUERIES_AT_ONCE):
        queries = slice(start, start + QUERIES_AT_ONCE)
        keys = slice(0, queries.stop)
        scaled = query[:, queries] * scale
        scores = _masked(scaled @ key[:, keys].mT, start, given.get("window_size_left"))
        weights = scores.softmax(-1)
        log_sums[:, queries] = scores.amax(-1, True) - weights.amax(-1, True).log()
        if saved_sums is not None:
            weights *= (log_sums[:, queries] - saved_sums[:, queries]).exp()
        dropped = _dropout(weights, given["dropout_p"], generator)
        output[:, queries] = dropped @ value[:, keys]
        if grad_output is not None:
            terms = (grad_output[:, queries] @ value[:, keys].mT).mul_(dropped)
            grad_scores = terms.addcmul_(weights, terms.sum(-1, keepdim=True), value=-1)
            grad_query[:, queries] = grad_scores @ key[:, keys] * scale
            grad_key[:, keys].baddbmm_(grad_scores.mT, scaled)
            grad_value[:, keys].baddbmm_(dropped.mT, grad_output[:, queries])
    by_group = [x.unflatten(0, (groups, -1)).sum(1) for x in (grad_key, grad_value)]
    return log_sums, output, grad_query, *by_group


def _attend_to_cache(part, given):
    """One sequence's output, where new tokens see every key that a bias does not hide."""
    query, key, value = (part(given[name]) for name in ("query", "key", "value"))
    key, value = (x.repeat_interleave(len(query) // len(x), 0) for x in (key, value))
    scores = query @ key.mT * (given["scale"] or query.shape[-1] ** -0.5)
    if given.get("attn_bias") is not None:
        scores += part(given["attn_bias"])
    return scores.softmax(-1) @ value


def _masked(scores, first_query, window):
    """To the keys that each query sees. `window` counts those before it."""
    positions = first_query + torch.arange(scores.shape[1])
    distances = positions.unsqueeze(1) - torch.arange(scores.shape[2])
    hidden = distances < 0
    if window is not None and window >= 0:
        hidden |= distances > window
    return scores.add_(torch.where(hidden, -torch.inf, 0.0))


def _dropout(weights, rate, generator):
    if not rate:
        return weights
    draws = np.frombuffer(generator.bytes(2 * weights.numel()), np.uint16)
    factors = (draws >= int(rate * 2**16)) * np.float32(1 / (1 - rate))
    return weights * torch.from_numpy(factors).view(weights.shape)
