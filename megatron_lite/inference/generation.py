"""Continuing a text one token at a time, on the training model with a key-value cache in it."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from megatron_lite.flags.inference import GenerationConfig
from megatron_lite.messages import UserError
from megatron_lite.model.block import Surroundings
from megatron_lite.model.gpt import GPTModel
from megatron_lite.model.layers import ColumnParallelLinear, RowParallelLinear
from megatron_lite.tokenizer import Tokenizer

# cuDNN would make a new plan for each length of the keys.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class KeyValueCache:
    """One block's `attend`: it takes a whole prompt first, and then single tokens."""

    def __init__(self) -> None:
        self._store, self._length = torch.empty(0), 0  # [2, b, groups, room, d]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
        new = torch.stack([key, value]).permute(0, 2, 3, 1, 4)
        start, end = self._length, self._length + len(query)
        if not start:
            self._store = new
        else:
            if end > self._store.shape[3]:
                self._store = torch.cat([self._store, torch.empty_like(self._store)], 3)
            self._store[:, :, :, start:end] = new
        self._length = end
        q, (k, v) = query.permute(1, 2, 0, 3), self._store[:, :, :, :end]
        with sdpa_kernel(WITHOUT_CUDNN) if q.is_cuda else contextlib.nullcontext():
            y = F.scaled_dot_product_attention(q, k, v, is_causal=not start, enable_gqa=True)
        return y.permute(2, 0, 1, 3)


@torch.inference_mode()
def next_logits(model: GPTModel, tokens: Sequence[int], start: int = 0) -> Tensor:
    """After `tokens`, which stand at `start` in the sequence that the call with start 0 began."""
    if not start:
        _begin_sequence(model)
    table = model.output_table.weight
    positions = range(start, start + len(tokens))
    x = model.embed(*torch.tensor([tokens, positions], device=table.device).unsqueeze(2))
    around = Surroundings(model.rotations(start, len(tokens)))
    x = model.run(range(model.architecture.num_layers), x, around)
    return _linear(model.final_norm(x[-1, 0]), table)


def _begin_sequence(model: GPTModel) -> None:
    for block in model.blocks.values():
        block.attention.attend = KeyValueCache()  # type: ignore[union-attr]
    for layer in model.modules():  # for one token, the parallel operator's overhead shows
        if isinstance(layer, ColumnParallelLinear | RowParallelLinear):
            layer.forward = partial(_linear, weight=layer.weight, bias=layer.bias)  # type: ignore


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """MKL may read the matrix on one thread for a single token, but it shares out a batch."""
    if not x.is_cpu or x.dtype != torch.float32 or x.numel() > x.shape[-1]:
        return F.linear(x, weight, bias)
    parts = weight.unflatten(0, (math.gcd(len(weight), torch.get_num_threads()), -1))
    y = torch.bmm(x.expand(len(parts), 1, -1), parts.mT).view(*x.shape[:-1], -1)
    return y if bias is None else y + bias


def draw(logits: Tensor, config: GenerationConfig, generator: torch.Generator) -> int:
    logits = logits.cpu()
    if not logits.isfinite().all():
        raise UserError("the logits are not finite; try --dtype fp32, or an earlier --ckpt-step")
    if not config.temperature:
        return int(logits.argmax())
    logits, tokens = logits.double(), torch.arange(len(logits))
    if config.top_k or config.top_p < 1:
        logits, tokens = logits.topk(min(config.top_k or len(logits), len(logits)))
    weights = ((logits - logits.max()) / config.temperature).softmax(0)
    if config.top_p < 1:
        weights = weights[weights.cumsum(0) - weights < config.top_p]
    return int(tokens[torch.multinomial(weights, 1, generator=generator)])


def generate(
    model: GPTModel, tokenizer: Tokenizer, prompt: Sequence[int], config: GenerationConfig
) -> Iterator[int]:
    """The new tokens. Past the end of the context, it goes on from the later half of it."""
    context, count = model.architecture.max_position_embeddings, config.max_new_tokens
    generator = torch.Generator().manual_seed(config.seed)
    tokens, cached = list(prompt), 0
    for _ in range(context - len(prompt) if count is None else count):
        if len(tokens) > context:
            tokens, cached = tokens[-(context // 2 or 1) :], 0
        # Some models have more rows than their tokenizer has tokens.
        logits = next_logits(model, tokens[cached:], cached)[: tokenizer.vocab_size]
        cached = len(tokens)
        tokens.append(draw(logits, config, generator))
        if tokens[-1] == tokenizer.eod and not config.ignore_eod:
            return
        yield tokens[-1]


def stream(tokenizer: Tokenizer, prompt: Sequence[int], new: Iterable[int]) -> Iterator[str]:
    """The text of `new`, in whole characters.

    Each piece is decoded after the one before it, since a tokenizer may drop a leading space.
    """
    shown, waiting = list(prompt), []
    for token in new:
        waiting.append(token)
        text = tokenizer.decode(shown + waiting)[len(tokenizer.decode(shown)) :]
        if text and not text.endswith("\N{REPLACEMENT CHARACTER}"):
            yield text
            shown, waiting = waiting, []
    yield tokenizer.decode(shown + waiting)[len(tokenizer.decode(shown)) :]
