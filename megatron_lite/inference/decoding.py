"""Turning ids into text while they are still being generated."""

from collections.abc import Iterable, Iterator, Sequence

from megatron_lite.tokenizer import Tokenizer

# The end of a prompt that is decoded with what follows, which might otherwise lose a leading space.
_DECODED_PROMPT_TOKENS = 8


def decode_continuation(
    tokenizer: Tokenizer, prompt: Sequence[int], new: Sequence[int], stops: Sequence[str] = ()
) -> str:
    """The text of the `new` tokens after a prompt, up to the first of the `stops` in it."""
    return "".join(until_stop(decode_incrementally(tokenizer, prompt, new), stops))


def until_stop(pieces: Iterable[str], stops: Sequence[str]) -> Iterator[str]:
    """Yield a stream of text up to the first of the `stops`. What may begin one is held back."""
    held_back = max(map(len, stops), default=1) - 1
    waiting = ""
    for piece in pieces:
        waiting += piece
        places = [waiting.index(stop) for stop in stops if stop in waiting]
        if places:
            yield waiting[: min(places)]
            return
        safe = max(len(waiting) - held_back, 0)
        yield waiting[:safe]
        waiting = waiting[safe:]
    yield waiting


def has_reached_stop(
    tokenizer: Tokenizer, tokens: list[int], new_count: int, stops: Sequence[str]
) -> bool:
    """Whether the text of the last `new_count` tokens has just come to one of the `stops`."""
    if not stops:
        return False
    longest = max(len(stop.encode()) for stop in stops)  # in tokens, at the most
    first = len(tokens) - min(new_count, longest + 1)
    before = tokens[max(first - _DECODED_PROMPT_TOKENS, 0) : first]
    text = _decode_after(tokenizer, before, tokens[first:])
    return any(stop in text for stop in stops)


def decode_incrementally(
    tokenizer: Tokenizer, prompt: Sequence[int], new: Iterable[int]
) -> Iterator[str]:
    """Yield the text of the `new` tokens as they come, but never half of a UTF-8 character."""
    previous = list(prompt[-_DECODED_PROMPT_TOKENS:])  # the tokens of the last piece
    waiting: list[int] = []
    for token in new:
        waiting.append(token)
        text = _decode_after(tokenizer, previous, waiting)
        if text and not text.endswith("\N{REPLACEMENT CHARACTER}"):
            yield text
            previous = waiting
            waiting = []
    yield _decode_after(tokenizer, previous, waiting)


def _decode_after(tokenizer: Tokenizer, previous: list[int], tokens: list[int]) -> str:
    """Decode `tokens` as they read after `previous`. Alone they might lose a leading space."""
    return tokenizer.decode(previous + tokens)[len(tokenizer.decode(previous)) :]
