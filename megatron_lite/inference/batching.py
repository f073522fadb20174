"""Reading prompts of uneven length into one cache (prefill), and what a model allows of that.

A module that keeps a state would take padding for text. So padding only ever follows a prompt, and
only in a model that was seen to keep no states. The prompts' caches are then joined, and from there
on every sequence takes one token in each pass.

States that grow with the text can be joined only at equal lengths. Such a batch is read as far as
its shortest prompt, and takes the rest of each longer one a token at a time.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_lite.inference.cache import BatchCache, KeyValueCache, StateAxes
from megatron_lite.inference.logits import advance, logits_of, next_logits
from megatron_lite.messages import log
from megatron_lite.model.gpt import GPTModel
from megatron_lite.tokenizer.chat import common_length

PREFILL_TOKENS = 2048  # the most that several prompts may have in one pass
PADDING_SHARE = 0.2  # the most of such a pass that may be padding
SHARED_PREFIX = 16  # the fewest tokens of a common prefix that repay a pass of their own
# A recipe's model may use the cache, or batches, if on so many tokens they change its logits by at
# most so much.
TRIED_TOKENS = 256
TRIED_PROMPTS = (9, 1, 34, 2, 10)  # their lengths
CACHE_TOLERANCE = 1e-4
# In 16 bits, rounding alone changes them by about the type's epsilon. Adapters are meant to see one
# token at a time, so a model that has nothing else may differ by this many epsilons.
ADAPTER_EPSILONS = 4
# What a part that cannot take a single token, or a joined batch, may raise.
PART_FAULTS = (RuntimeError, LookupError, TypeError, ValueError)


class StateLayout(NamedTuple):
    """How the states that a model keeps, besides keys and values, lie in a batch."""

    axes: StateAxes
    grows: bool = False  # the shape of a state depends on the length of the text


@dataclass
class _Findings:
    """What trials have shown of one model. It keeps them, since they take a few passes."""

    can_cache: bool | None = None
    has_tried_batches: bool = False
    layout: StateLayout | None = None


@torch.inference_mode()
def prefill(
    model: GPTModel,
    prompts: Sequence[list[int]],
    layout: StateLayout,
    prefix: KeyValueCache | None = None,
    room: int = 0,
) -> tuple[BatchCache, Tensor]:
    """Read the prompts. Returns a cache with `room` to spare, and the next logits [b, vocabulary].

    What all prompts begin with is read only once, into `prefix`, which may already hold some of it.
    A single prompt goes on in that very cache. If states grow, only as many tokens of each prompt
    are read as the shortest has.
    """
    if prefix is None:
        prefix = KeyValueCache()
    if len(prompts) == 1:
        return prefix, _prefill_one(model, prompts[0], prefix).unsqueeze(0)

    axes = layout.axes
    if layout.grows:
        shortest = min(map(len, prompts))
        prompts = [prompt[:shortest] for prompt in prompts]

    # Each prompt's last token must pass by itself, for its logits.
    common = prompts[0][: min(common_length(prompts[0], prompt[:-1]) for prompt in prompts)]
    prefix.rewind(common)
    if len(common) - prefix.length >= SHARED_PREFIX:
        advance(model, [common[prefix.length :]], prefix)
    rests = [prompt[prefix.length :] for prompt in prompts]

    caches: dict[int, BatchCache] = {}
    last_hidden: dict[int, Tensor] = {}
    for group in _groups(rests, may_pad=not axes):
        width = len(rests[group[0]])
        cache = BatchCache(len(group))
        if prefix.length:
            cache = BatchCache.joined([prefix] * len(group), axes, room=width)
        padded = [rests[n] + [0] * (width - len(rests[n])) for n in group]
        hidden = advance(model, padded, cache)
        for row, n in enumerate(group):
            last_hidden[n] = hidden[len(rests[n]) - 1, row].clone()
            if axes:
                caches[n] = cache.selected([row], axes)
            else:
                caches[n] = cache.truncated(row, len(prompts[n]))

    numbers = range(len(prompts))
    logits = logits_of(model, torch.stack([last_hidden[n] for n in numbers]))
    return BatchCache.joined([caches[n] for n in numbers], axes, room), logits


def _prefill_one(model: GPTModel, prompt: list[int], cache: KeyValueCache) -> Tensor:
    """Read what the cache lacks of a prompt, and return the next logits [vocabulary]."""
    shared = cache.rewind(prompt[:-1])  # the last must pass again, for its logits
    if cache.length < shared:  # leaves a snapshot where the next prompt may differ
        advance(model, [prompt[cache.length : shared]], cache)
    return next_logits(model, prompt[cache.length :], cache)


def _groups(prompts: Sequence[list[int]], may_pad: bool) -> Iterator[list[int]]:
    """Yield the numbers of prompts of like length, which share a pass. The longest comes first."""
    group: list[int] = []
    tokens = 0
    for number in sorted(range(len(prompts)), key=lambda n: -len(prompts[n])):
        tokens += len(prompts[number])
        if group:
            with_padding = len(prompts[group[0]]) * (len(group) + 1)
            allowed_padding = PADDING_SHARE * with_padding if may_pad else 0
            if with_padding > PREFILL_TOKENS or with_padding - tokens > allowed_padding:
                yield group
                group = []
                tokens = len(prompts[number])
        group.append(number)
    yield group


# Trials


def can_cache(model: GPTModel) -> bool:
    """Whether the KV cache leaves the model's logits as they are.

    It does not if a recipe's part looks at earlier tokens other than through its context.
    """
    findings = _findings_of(model)
    if findings.can_cache is None:
        findings.can_cache = not model.recipe.changes_model or _cache_gives_same_logits(model)
        if not findings.can_cache:
            log.warning(
                "the cache changes this recipe's logits, so each token reads the whole text again"
            )
    return findings.can_cache


def state_layout(model: GPTModel) -> StateLayout | None:
    """How the model's states lie in a batch, or None if it cannot generate in batches.

    It cannot if a state is not a tensor with an axis for the sequences.
    """
    findings = _findings_of(model)
    if findings.has_tried_batches or not can_cache(model):
        return findings.layout
    layout = _find_state_layout(model)
    if layout and model.recipe.changes_model and not _batch_gives_same_logits(model, layout):
        layout = None
    if layout is None:
        log.warning("a batch changes this model's logits, so prompts are continued one at a time")
    findings.layout = layout
    findings.has_tried_batches = True
    return layout


def _findings_of(model: GPTModel) -> _Findings:
    return vars(model).setdefault("_generation_findings", _Findings())


def _find_state_layout(model: GPTModel) -> StateLayout | None:
    """Find the one axis of each state that doubles with the batch, and whether any state grows."""
    one = _state_shapes(model, [[0]])
    if not one:
        return StateLayout({})
    try:
        two = _state_shapes(model, [[0], [0]])
    except PART_FAULTS:
        return None

    axes = {}
    for key, shape in one.items():
        sizes = zip(shape, two[key], strict=False)
        doubling = [axis for axis, pair in enumerate(sizes) if pair == (1, 2)]
        if len(doubling) != 1:
            return None
        axes[key] = doubling[0]
    longer = _tried_tokens(model, min(max(TRIED_PROMPTS), model.spec.context_length))
    return StateLayout(axes, grows=_state_shapes(model, [longer]) != one)


def _state_shapes(model: GPTModel, rows: list[list[int]]) -> dict[tuple[int, str], tuple[int, ...]]:
    """The shape of each state after these sequences. One that is no tensor has no axes."""
    cache = BatchCache(len(rows))
    advance(model, rows, cache)
    return {
        (layer, name): state.shape if isinstance(state, Tensor) else ()
        for layer, states in cache.states.items()
        for name, state in states.items()
    }


def _cache_gives_same_logits(model: GPTModel) -> bool:
    tokens = _tried_tokens(model, max(min(TRIED_TOKENS, model.spec.context_length), 2))
    expected = next_logits(model, tokens)
    cache = BatchCache()
    next_logits(model, tokens[:-1], cache)
    try:
        return _are_close(model, next_logits(model, tokens[-1:], cache), expected)
    except PART_FAULTS:
        return False


@torch.inference_mode()
def _batch_gives_same_logits(model: GPTModel, layout: StateLayout) -> bool:
    """Whether uneven prompts, and a token after each, have the logits that they have alone."""
    longest = max(model.spec.context_length - 1, 1)
    texts = [_tried_tokens(model, min(length, longest) + 1, length) for length in TRIED_PROMPTS]
    try:
        cache, _ = prefill(model, [text[:-1] for text in texts], layout)
        texts = [text[: read + 1] for text, read in zip(texts, cache.lengths, strict=True)]
        logits = logits_of(model, advance(model, [text[-1:] for text in texts], cache)[0])
    except PART_FAULTS:
        return False
    pairs = zip(logits, texts, strict=True)
    return all(_are_close(model, row, next_logits(model, text)) for row, text in pairs)


def _tried_tokens(model: GPTModel, count: int, first: int = 0) -> list[int]:
    return [(first + 7 * n) % model.spec.vocab_size for n in range(count)]


def _are_close(model: GPTModel, actual: Tensor, expected: Tensor) -> bool:
    tolerance = CACHE_TOLERANCE
    if not model.recipe.has_parts:
        tolerance = max(tolerance, ADAPTER_EPSILONS * torch.finfo(expected.dtype).eps)
    expected = expected.float()  # the norm of fp16 logits may overflow
    return bool((actual - expected).norm() <= tolerance * expected.norm())
