"""The loop of generation, which continues a batch of prompts by one token in each pass."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from megatron_lite.inference.batching import StateLayout, can_cache, prefill, state_layout
from megatron_lite.inference.cache import KeyValueCache
from megatron_lite.inference.decoding import has_reached_stop
from megatron_lite.inference.flags import GenerationConfig
from megatron_lite.inference.logits import advance, logits_of
from megatron_lite.inference.packing import Packing
from megatron_lite.inference.sampling import draw, penalised
from megatron_lite.model.gpt import GPTModel
from megatron_lite.tokenizer import Tokenizer

FIRST_ROOM = 128  # new tokens for which a batch's cache has room before it must grow
LENGTH_SPREAD = 64  # the most that a batch's prompts differ by, if read a token at a time


@dataclass(eq=False)
class _Continuation:
    """One prompt, and what has been generated after it."""

    tokens: list[int]  # the prompt, and then the new ones
    limit: int  # the most new tokens
    generator: torch.Generator
    new: list[int] = field(default_factory=list)
    first_seen: int = 0  # the model no longer sees the tokens before this one
    has_stopped: bool = False

    @property
    def is_done(self) -> bool:
        return self.has_stopped or len(self.new) >= self.limit

    @property
    def seen_length(self) -> int:
        return len(self.tokens) - self.first_seen


def generate(
    model: GPTModel,
    tokenizer: Tokenizer,
    prompt: Sequence[int],
    config: GenerationConfig,
    cache: KeyValueCache | None = None,
    stops: Sequence[int] = (),
) -> Iterator[int]:
    """Yield the tokens that follow one prompt, as they are drawn. See `generate_all`."""
    loop = _Loop(model, tokenizer, config, cache, stops)
    (continuation,) = loop.begin([prompt])
    yielded = 0
    for _ in loop.run([continuation]):
        yield from continuation.new[yielded:]
        yielded = len(continuation.new)


def generate_all(
    model: GPTModel,
    tokenizer: Tokenizer,
    prompts: Sequence[Sequence[int]],
    config: GenerationConfig,
    cache: KeyValueCache | None = None,
    stops: Sequence[int] = (),
) -> Iterator[list[int]]:
    """Yield the tokens that follow each prompt, in order. They are generated in batches.

    They end before one of `stops`, by default the tokenizer's, or with the token that completes a
    stop text. A given `cache` saves the work on a prefix that it shares with the prompts. Past the
    end of the model's context, generation goes on from the later half of it, but not in a chat.
    """
    loop = _Loop(model, tokenizer, config, cache, stops)
    continuations = loop.begin(prompts)
    steps = loop.run(continuations)
    for continuation in continuations:
        while not continuation.is_done:
            next(steps)
        yield continuation.new


class _Loop:
    """Generation with one model and one set of options."""

    def __init__(
        self,
        model: GPTModel,
        tokenizer: Tokenizer,
        config: GenerationConfig,
        cache: KeyValueCache | None,
        stops: Sequence[int],
    ) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._config = config
        self._context = model.spec.context_length
        self._prefix = KeyValueCache() if cache is None else cache
        self._stops = set(config.stop_tokens)
        if not config.ignore_eod:
            self._stops.update(stops or tokenizer.stops)

    def begin(self, prompts: Sequence[Sequence[int]]) -> list[_Continuation]:
        """Give each prompt its limit, and random numbers that no other prompt has a part in."""
        config = self._config
        continuations = []
        occurrences: Counter[tuple[int, ...]] = Counter()
        for prompt in map(tuple, prompts):
            limit = self._context - len(prompt)
            if config.max_new_tokens is not None and config.chat:
                limit = min(limit, config.max_new_tokens)
            elif config.max_new_tokens is not None:
                limit = config.max_new_tokens
            occurrences[prompt] += 1
            key = repr((config.seed, occurrences[prompt], prompt)).encode()
            seed = int.from_bytes(hashlib.blake2b(key, digest_size=7).digest(), "little")
            generator = torch.Generator().manual_seed(seed)  # on the CPU, whatever the device
            continuations.append(_Continuation(list(prompt), limit, generator))
        return continuations

    def run(self, continuations: list[_Continuation]) -> Iterator[None]:
        """Generate until all are done, and pause after each step."""
        waiting = [each for each in continuations if not each.is_done]
        layout = None
        if len(waiting) > 1 and self._config.batch_size > 1:
            layout = state_layout(self._model)
        packing = Packing(self._model, sum(each.limit for each in waiting))
        while waiting:
            for each in waiting:
                if each.seen_length > self._context:
                    each.first_seen = len(each.tokens) - max(self._context // 2, 1)
            batch = self._next_batch(waiting, layout)
            yield from self._run_batch(batch, layout or StateLayout({}), packing)
            waiting = [each for each in waiting if not each.is_done]

    def _next_batch(
        self, waiting: list[_Continuation], layout: StateLayout | None
    ) -> list[_Continuation]:
        """Choose the first sequence that waits, and others that can go with it."""
        first = waiting[0]
        if layout is None:
            return [first]
        if layout.grows:
            spread = min(LENGTH_SPREAD, first.limit)
            length = first.seen_length
            waiting = [each for each in waiting if abs(each.seen_length - length) <= spread]
        return waiting[: self._config.batch_size]

    def _run_batch(
        self, batch: list[_Continuation], layout: StateLayout, packing: Packing
    ) -> Iterator[None]:
        """Continue a batch until each of its sequences is done, or has to be read again."""
        model = self._model
        uses_cache = can_cache(model)
        prompts = [each.tokens[each.first_seen :] for each in batch]
        room = min(FIRST_ROOM, max(each.limit for each in batch))
        prefix = self._prefix if uses_cache else None
        with packing.in_use():
            cache, logits = prefill(model, prompts, layout, prefix, room)

        while True:
            # Some models have more rows than their tokenizer has tokens.
            logits = logits[:, : self._tokenizer.vocab_size].float().cpu()
            for each, read, row in zip(batch, cache.lengths, logits, strict=True):
                if read == each.seen_length:  # or else its prompt goes on
                    self._extend(each, row)
            yield

            going_on = [n for n, each in enumerate(batch) if self._goes_on(each)]
            if not going_on or not uses_cache:
                return
            if len(going_on) < len(batch):
                cache = cache.selected(going_on, layout.axes)
                batch = [batch[n] for n in going_on]
            places = zip(batch, cache.lengths, strict=True)
            rows = [[each.tokens[each.first_seen + read]] for each, read in places]
            with torch.inference_mode(), packing.in_use():
                logits = logits_of(model, advance(model, rows, cache)[0])

    def _goes_on(self, continuation: _Continuation) -> bool:
        return not continuation.is_done and continuation.seen_length <= self._context

    def _extend(self, continuation: _Continuation, logits: Tensor) -> None:
        """Draw a sequence's next token, and note if it has come to a stop."""
        config = self._config
        logits = penalised(logits, continuation.tokens, config.repetition_penalty)
        token = draw(logits, config, continuation.generator)
        if token in self._stops:
            continuation.has_stopped = True
            return
        continuation.tokens.append(token)
        continuation.new.append(token)
        continuation.has_stopped = has_reached_stop(
            self._tokenizer, continuation.tokens, len(continuation.new), config.stop
        )
