"""From a user's texts and conversations to the ids of prompts that the model can take."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from megatron_lite.inference.flags import GenerationConfig
from megatron_lite.messages import UserError, say
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.base import SPELLED, UnencodableText
from megatron_lite.tokenizer.chat import Chat
from megatron_lite.tokenizer.conversation import Message


@dataclass(frozen=True)
class Prompter:
    """Encodes one model's prompts. Each method refuses a bad one, which it calls `name`."""

    tokenizer: Tokenizer
    context_length: int
    start: list[int]  # the ids that come before each text
    was_tuned_on_chats: bool

    @cached_property
    def chat(self) -> Chat:
        """The model's chat format, with a notice if it was never trained on one."""
        chat = Chat(self.tokenizer)
        if not self.tokenizer.chat_template and not self.was_tuned_on_chats:
            say("notice: this model has no chat template, so it gets one that it never saw")
        return chat

    def of_text(self, text: str, config: GenerationConfig, name: str) -> list[int]:
        """The prompt of a plain text."""
        tokenizer = self.tokenizer
        try:
            ids = self.start + tokenizer.encode(text, config.special_tokens_in_text)
        except UnencodableText as error:
            raise UserError(f"{name}: {error}") from None
        if max(ids, default=0) >= tokenizer.vocab_size:
            raise UserError(
                f"{name} spells a special token that the model has no row for; remove it"
            )
        if not config.special_tokens_in_text:
            spelled = tokenizer.count_special(text)
            if spelled:
                say("notice: " + SPELLED % f"{spelled:,}")
        return self.of_ids(ids, config, name)

    def of_ids(self, ids: list[int], config: GenerationConfig, name: str) -> list[int]:
        """The prompt of these ids, or the start of a new document if there are none."""
        if not ids:
            ids = [max(self.tokenizer.eod, 0)]  # a tokenizer of characters has no eod
        ends_with_context = config.max_new_tokens is None
        self._require_room(ids, name, room=int(ends_with_context))
        return ids

    def of_messages(self, messages: Sequence[Message], name: str) -> list[int]:
        """The prompt after which the model answers these messages."""
        try:
            ids = self.chat.prompt(messages)
        except UnencodableText as error:
            raise UserError(f"{name}: {error}") from None
        self._require_room(ids, name, room=1)
        return ids

    def _require_room(self, ids: list[int], name: str, room: int) -> None:
        if len(ids) + room > self.context_length:
            raise UserError(
                f"{name} has {len(ids):,} tokens, which leave no room in the model's context of "
                f"{self.context_length:,}; shorten it"
            )
