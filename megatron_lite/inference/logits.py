"""The forward pass of inference, from ids to logits, on the same model that training uses."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_lite.inference.cache import KeyValueCache
from megatron_lite.kernels.cross_entropy import capped
from megatron_lite.kernels.matmul import linear, linear_one_token
from megatron_lite.model.forward_pass import ForwardPass
from megatron_lite.model.gpt import GPTModel
from megatron_lite.model.microbatch import Microbatch


def hidden_states(model: GPTModel, ids: Tensor, cache: KeyValueCache | None = None) -> Tensor:
    """Run all but the output layer: ids [s, b], which follow any in `cache`, -> [s, b, h]."""
    start = 0 if cache is None else cache.length
    positions = torch.arange(start, start + len(ids), device=ids.device)
    # No loss is computed, so nothing reads the labels or their weights.
    batch = Microbatch(ids, positions.unsqueeze(1).expand_as(ids), labels=ids, token_weights=ids)
    forward = ForwardPass(model, batch, cache=cache)
    x = forward.run_blocks(range(model.spec.num_layers), forward.begin())
    return model.scale_for_logits(forward.end(x))


def logits_of(model: GPTModel, hidden: Tensor) -> Tensor:
    """Apply the output layer and any soft cap to one hidden state [h], or to several [n, h]."""
    weight = model.output_table.weight
    logits = linear_one_token(hidden, weight) if hidden.dim() == 1 else linear(hidden, weight)
    if model.spec.logit_cap:
        logits = capped(logits, model.spec.logit_cap)[0]
    return logits


@torch.inference_mode()
def next_logits(
    model: GPTModel, tokens: Sequence[int], cache: KeyValueCache | None = None
) -> Tensor:
    """Return the logits of the token after `tokens`, which follow and then join those cached."""
    if cache is None:
        cache = KeyValueCache()
    ids = torch.tensor(tokens, device=model.groups.device)
    hidden = hidden_states(model, ids.unsqueeze(1), cache)
    cache.advance(tokens)
    return logits_of(model, hidden[-1, 0])
