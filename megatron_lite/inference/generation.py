"""The loop of generation, which continues a prompt one token at a time."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import torch

from megatron_lite.inference.cache import KeyValueCache
from megatron_lite.inference.flags import GenerationConfig
from megatron_lite.inference.logits import next_logits
from megatron_lite.inference.sampling import draw
from megatron_lite.messages import log
from megatron_lite.model.gpt import GPTModel
from megatron_lite.tokenizer import Tokenizer

# A recipe's model may use the cache if, on so many tokens, its logits differ by at most so much.
TRIED_TOKENS = 256
CACHE_TOLERANCE = 1e-4


def generate(
    model: GPTModel,
    tokenizer: Tokenizer,
    prompt: Sequence[int],
    config: GenerationConfig,
    cache: KeyValueCache | None = None,
    stops: Sequence[int] = (),
) -> Iterator[int]:
    """Yield the tokens that follow `prompt`, up to one of `stops`, by default the tokenizer's.

    A given `cache` saves the work on a prefix that it shares with the prompt. Past the end of the
    model's context, generation goes on from the later half of it.
    """
    context = model.spec.context_length
    count = config.max_new_tokens
    if count is None:
        count = context - len(prompt)
    if not stops:
        stops = tokenizer.stops
    if cache is None:
        cache = KeyValueCache()
    uses_cache = can_cache(model)
    generator = torch.Generator().manual_seed(config.seed)

    tokens = list(prompt)
    shared = cache.rewind(tokens[:-1])  # the last must pass again, for its logits
    if uses_cache and cache.length < shared:  # leaves a snapshot where the next prompt may differ
        next_logits(model, tokens[cache.length : shared], cache)
    for _ in range(count):
        if len(tokens) > context:
            tokens = tokens[-max(context // 2, 1) :]
            cache = KeyValueCache()
        if not uses_cache:
            cache = KeyValueCache()
        logits = next_logits(model, tokens[cache.length :], cache)
        # Some models have more rows than their tokenizer has tokens.
        token = draw(logits[: tokenizer.vocab_size], config, generator)
        if token in stops and not config.ignore_eod:
            return
        tokens.append(token)
        yield token


@lru_cache(maxsize=1)  # a conversation or a task generates many times with one model
def can_cache(model: GPTModel) -> bool:
    """Whether the KV cache leaves the model's logits as they are.

    It does not if a recipe's part looks at earlier tokens other than through its context.
    """
    if not model.recipe.changes_model or _cache_gives_same_logits(model):
        return True
    log.warning("the cache changes this recipe's logits, so each token reads the whole text again")
    return False


def _cache_gives_same_logits(model: GPTModel) -> bool:
    count = max(min(TRIED_TOKENS, model.spec.context_length), 2)
    tokens = [7 * n % model.spec.vocab_size for n in range(count)]
    expected = next_logits(model, tokens)
    cache = KeyValueCache()
    next_logits(model, tokens[:-1], cache)
    try:
        actual = next_logits(model, tokens[-1:], cache)
    except (RuntimeError, IndexError):  # a part may fail on a single token
        return False
    return bool((actual - expected).norm() <= CACHE_TOLERANCE * expected.norm())
