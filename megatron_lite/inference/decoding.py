"""Turning ids into text while they are still being generated."""

from collections.abc import Iterable, Iterator, Sequence

from megatron_lite.tokenizer import Tokenizer


def decode_incrementally(
    tokenizer: Tokenizer, prompt: Sequence[int], new: Iterable[int]
) -> Iterator[str]:
    """Yield the text of the `new` tokens as they come, but never half of a UTF-8 character."""
    previous = list(prompt)  # the tokens of the last piece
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
