"""Continuing a text one token at a time, on the training model with a key-value cache."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from megatron_lite.inference.flags import GenerationConfig
from megatron_lite.kernels.attention import attend
from megatron_lite.kernels.cross_entropy import capped
from megatron_lite.kernels.matmul import linear, linear_one_token
from megatron_lite.messages import UserError, log
from megatron_lite.model.forward_pass import ForwardPass
from megatron_lite.model.gpt import GPTModel
from megatron_lite.model.microbatch import Microbatch
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.chat import common_length

# cuDNN would make a new plan for each length of the keys.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
TRIED_TOKENS = 256  # to see whether a recipe's model can use the cache


class KeyValueCache:
    """Attends for new tokens, which follow the `tokens` whose keys and values it holds."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        # By layer, and call within it: [2 or 1, b, groups, room, d]
        self._stores: dict[tuple[int, int], Tensor] = {}

    @property
    def length(self) -> int:
        return len(self.tokens)

    def attend(
        self, layer: int, call: int, query: Tensor, key: Tensor, value: Tensor | None, window: int
    ) -> Tensor:
        """Takes and gives [s, b, heads, d]. With no value, the key is a latent for both."""
        new = torch.stack([key] if value is None else [key, value]).permute(0, 2, 3, 1, 4)
        start, end, store = len(self.tokens), len(self.tokens) + len(query), new
        if start:
            store = self._stores[layer, call]
            while end > store.shape[3]:
                store = torch.cat([store, torch.empty_like(store)], 3)
            store[:, :, :, start:end] = new
        self._stores[layer, call] = store
        if 0 < window < len(query) and not start:
            return attend(query, key, key if value is None else value, window=window)
        seen, mask = store[:, :, :, max(0, start + 1 - (window or end)) : end], None
        q, k, v = query.permute(1, 2, 0, 3), seen[0], seen[-1]
        if start and len(query) > 1:
            old = k.shape[2] - len(query)
            mask = q.new_ones(len(query), k.shape[2], dtype=torch.bool).tril(old)
            mask = mask.triu(old + 1 - (window or end))
        if value is None:  # no fused kernel groups heads as large as a latent
            k = v = k.expand(-1, q.shape[1], -1, -1)
        with sdpa_kernel(WITHOUT_CUDNN) if q.is_cuda else contextlib.nullcontext():
            y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=not start, enable_gqa=True)
        return y.permute(2, 0, 1, 3)

    def advance(self, tokens: Sequence[int]) -> None:
        self.tokens += tokens

    def rewind(self, text: list[int]) -> None:
        """Keep only what `text` begins with."""
        self.tokens = text[: common_length(self.tokens, text)]


def hidden_states(model: GPTModel, ids: Tensor, cache: KeyValueCache | None = None) -> Tensor:
    """From [s, b] to what the output layer takes, [s, b, h]."""
    start = len(cache.tokens) if cache else 0
    places = torch.arange(start, start + len(ids), device=ids.device).unsqueeze(1).expand_as(ids)
    forward = ForwardPass(model, Microbatch(ids, places, ids, ids), cache=cache)
    x = forward.run_blocks(range(model.spec.num_layers), forward.embed(ids))
    return model.scale_for_logits(model.final_norm(x))


def logits_of(model: GPTModel, x: Tensor) -> Tensor:
    """For one hidden state, or a row of them."""
    logits = (linear_one_token if x.dim() == 1 else linear)(x, model.output_table.weight)
    cap = model.spec.logit_cap
    return capped(logits, cap)[0] if cap else logits


@torch.inference_mode()
def next_logits(
    model: GPTModel, tokens: Sequence[int], cache: KeyValueCache | None = None
) -> Tensor:
    """After `tokens`, which follow those in the cache."""
    cache, ids = cache or KeyValueCache(), torch.tensor(tokens, device=model.groups.device)
    x = hidden_states(model, ids.unsqueeze(1), cache)
    cache.advance(tokens)
    return logits_of(model, x[-1, 0])


@lru_cache(maxsize=1)
def can_cache(model: GPTModel) -> bool:
    """Not if a recipe's part looks at earlier tokens other than through `context.attend`."""
    if not model.recipe.changes_model:
        return True
    count, cache = min(TRIED_TOKENS, model.spec.context_length), KeyValueCache()
    tokens = [7 * n % model.spec.vocab_size for n in range(max(count, 2))]
    whole, _ = next_logits(model, tokens), next_logits(model, tokens[:-1], cache)
    with contextlib.suppress(RuntimeError, IndexError):
        if (next_logits(model, tokens[-1:], cache) - whole).norm() <= 1e-4 * whole.norm():
            return True
    log.warning("the cache changes this recipe's logits, so each token reads the whole text again")
    return False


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
    model: GPTModel,
    tokenizer: Tokenizer,
    prompt: Sequence[int],
    config: GenerationConfig,
    cache: KeyValueCache | None = None,
    stops: Sequence[int] = (),
) -> Iterator[int]:
    """The new tokens. Past the end of the context, it goes on from the later half of it."""
    context, count = model.spec.context_length, config.max_new_tokens
    generator, stops = torch.Generator().manual_seed(config.seed), stops or tokenizer.stops
    tokens, cache, is_cached = list(prompt), cache or KeyValueCache(), can_cache(model)
    cache.rewind(tokens[:-1])  # the last must pass again, for its logits
    for _ in range(context - len(prompt) if count is None else count):
        if len(tokens) > context:
            tokens, cache = tokens[-(context // 2 or 1) :], KeyValueCache()
        cache = cache if is_cached else KeyValueCache()
        # Some models have more rows than their tokenizer has tokens.
        logits = next_logits(model, tokens[len(cache.tokens) :], cache)[: tokenizer.vocab_size]
        tokens.append(draw(logits, config, generator))
        if tokens[-1] in stops and not config.ignore_eod:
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
