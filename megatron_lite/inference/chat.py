"""A conversation with a model, whose cache lasts from one turn to the next."""

from collections.abc import Iterator
from dataclasses import replace

from megatron_lite.inference.flags import GenerationConfig
from megatron_lite.inference.generation import KeyValueCache, generate, stream
from megatron_lite.inference.trained import Trained
from megatron_lite.messages import UserError, say
from megatron_lite.tokenizer.conversation import Message


class Conversation:
    def __init__(self, trained: Trained, config: GenerationConfig) -> None:
        self._chat, self._tokenizer, self._config = trained.chat(), trained.tokenizer, config
        self._model, self._cache = trained.model(), KeyValueCache()
        system = {"role": "system", "content": config.system_prompt}
        self._opening = [system] if config.system_prompt else []
        self.turns: list[Message] = []

    def answer(self, text: str) -> Iterator[str]:
        """As it is written. One that is cut short stays in the conversation as far as it got."""
        config, context = self._config, self._model.spec.context_length
        most = context if config.max_new_tokens is None else config.max_new_tokens
        turns = [*self.turns, {"role": "user", "content": text}]
        prompt = self._chat.prompt(self._opening + turns)
        while len(prompt) + min(most, context // 4) > context and len(turns) > 1:
            turns = turns[2:]
            prompt = self._chat.prompt(self._opening + turns)
        if len(prompt) >= context:
            raise UserError(
                f"this turn has {len(prompt):,} tokens with its template, which leave no room in "
                f"the model's context of {context:,}; shorten it"
            )
        if forgotten := len(self.turns) + 1 - len(turns):
            say(f"notice: the context is full; the model forgets the oldest {forgotten} messages")
        answer = {"role": "assistant", "content": ""}
        self.turns = [*turns, answer]
        self._config = replace(config, seed=config.seed + 1)  # or each turn would draw alike
        config = replace(config, max_new_tokens=min(most, context - len(prompt)))
        new = generate(self._model, self._tokenizer, prompt, config, self._cache, self._chat.stops)
        for piece in stream(self._tokenizer, prompt, new):
            answer["content"] += piece
            yield piece
