"""A conversation with a model, whose KV cache lasts from one turn to the next."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace

from megatron_lite.inference.cache import KeyValueCache
from megatron_lite.inference.decoding import decode_incrementally, until_stop
from megatron_lite.inference.flags import GenerationConfig
from megatron_lite.inference.generation import generate
from megatron_lite.inference.trained import Trained
from megatron_lite.messages import UserError, say
from megatron_lite.tokenizer.conversation import Message

# A full context is cut down to this share of the longest prompt. All that stays must be computed
# again after a cut, so dropping only what is needed would cost a whole context at every turn.
KEPT_SHARE = 2 / 3


class Conversation:
    """The turns of a user and a model, of which the oldest are dropped when the context is full."""

    def __init__(self, trained: Trained, config: GenerationConfig) -> None:
        self._chat = trained.chat()
        self._tokenizer = trained.tokenizer
        self._model = trained.model()
        self._context = trained.spec.context_length
        self._cache = KeyValueCache()
        self._config = config
        self._seed = config.seed  # of the next answer
        self._longest_answer = self._context
        if config.max_new_tokens is not None:
            self._longest_answer = config.max_new_tokens
        self._opening: list[Message] = []
        if config.system_prompt:
            self._opening.append({"role": "system", "content": config.system_prompt})
        self.turns: list[Message] = []

    def answer(self, text: str) -> Iterator[str]:
        """Yield the model's answer to the user's `text`, in pieces as it is generated.

        An answer that is cut short stays in the conversation as far as it got.
        """
        all_turns = [*self.turns, {"role": "user", "content": text}]
        turns, prompt = self._fit_into_context(all_turns)
        forgotten = len(all_turns) - len(turns)
        if forgotten:
            say(f"notice: the context is full; the model forgets the oldest {forgotten} messages")
        answer = {"role": "assistant", "content": ""}
        self.turns = [*turns, answer]

        count = min(self._longest_answer, self._context - len(prompt))
        config = replace(self._config, max_new_tokens=count, seed=self._seed)
        self._seed += 1  # or each turn would draw alike
        new = generate(self._model, self._tokenizer, prompt, config, self._cache, self._chat.stops)
        for piece in until_stop(decode_incrementally(self._tokenizer, prompt, new), config.stop):
            answer["content"] += piece
            yield piece

    def _fit_into_context(self, turns: list[Message]) -> tuple[list[Message], list[int]]:
        """Drop the oldest exchanges if an answer has no room. Returns the rest, and their ids."""
        longest_prompt = self._context - min(self._longest_answer, self._context // 4)
        prompt = self._chat.prompt(self._opening + turns)
        if len(prompt) > longest_prompt:
            needed = self._exchanges_to_drop(turns, longest_prompt)
            wanted = self._exchanges_to_drop(turns, int(KEPT_SHARE * longest_prompt))
            all_but_the_latest = len(turns) // 2 - 1
            dropped = max(needed, min(wanted, all_but_the_latest))
            turns = turns[2 * dropped :]
            prompt = self._chat.prompt(self._opening + turns)
        if len(prompt) >= self._context:
            raise UserError(
                f"this turn has {len(prompt):,} tokens with its template, which leave no room in "
                f"the model's context of {self._context:,}; shorten it"
            )
        return turns, prompt

    def _exchanges_to_drop(self, turns: list[Message], longest_prompt: int) -> int:
        """The fewest exchanges without which the prompt is no longer than this, or else all."""

        def fits_from(start: int) -> bool:
            return len(self._chat.prompt(self._opening + turns[start:])) <= longest_prompt

        earlier_questions = range(0, len(turns) - 1, 2)
        return bisect_left(earlier_questions, True, key=fits_from)
