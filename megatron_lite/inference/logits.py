"""The forward pass of inference, from ids to logits, on the same model that training uses."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_lite.inference.cache import BatchCache
from megatron_lite.kernels.cross_entropy import capped
from megatron_lite.kernels.ordinary_linear import ordinary_linear
from megatron_lite.model.forward_pass import ForwardPass
from megatron_lite.model.gpt import GPTModel
from megatron_lite.model.microbatch import Microbatch


def hidden_states(model: GPTModel, ids: Tensor, cache: BatchCache | None = None) -> Tensor:
    """Run all but the output layer: ids [s, b], which follow any in `cache`, -> [s, b, h]."""
    positions = torch.arange(len(ids), device=ids.device).unsqueeze(1)
    if cache is not None:
        cache.begin_pass()
        positions = positions + torch.tensor(cache.lengths, device=ids.device)
    # No loss is computed, so nothing reads the labels or their weights.
    batch = Microbatch(ids, positions.expand_as(ids), labels=ids, token_weights=ids)
    forward = ForwardPass(model, batch, cache=cache)
    x = forward.run_blocks(range(model.spec.num_layers), forward.begin())
    return model.scale_for_logits(forward.end(x))


def logits_of(model: GPTModel, hidden: Tensor) -> Tensor:
    """Apply the output layer and any soft cap: [..., h] -> [..., vocabulary]."""
    logits = ordinary_linear(hidden, model.output_table.weight)
    if model.spec.logit_cap:
        logits = capped(logits, model.spec.logit_cap)[0]
    return logits


@torch.inference_mode()
def advance(model: GPTModel, rows: Sequence[Sequence[int]], cache: BatchCache) -> Tensor:
    """Run equally many new tokens of each sequence in `cache`. Returns hidden states [s, b, h]."""
    ids = torch.tensor(rows, device=model.groups.device).T
    hidden = hidden_states(model, ids, cache)
    cache.advance(rows)
    return hidden


@torch.inference_mode()
def next_logits(model: GPTModel, tokens: Sequence[int], cache: BatchCache | None = None) -> Tensor:
    """Return the logits of the token after `tokens`, which follow and then join those cached."""
    if cache is None:
        cache = BatchCache()
    return logits_of(model, advance(model, [tokens], cache)[-1, 0])
