"""One of our tokenizers, behind as much of transformers' interface as lm-eval's `hf` model uses."""

from collections.abc import Sequence
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from megatron_lite.inference.trained import Trained
from megatron_lite.tokenizer.chat import Chat
from megatron_lite.tokenizer.chat.encoding import without_start_token
from megatron_lite.tokenizer.conversation import Message
from megatron_lite.tokenizer.template import bounded

PADDING = -1  # fills a batch of ids, and decodes to nothing


class HarnessTokenizer:
    """Encodes, decodes and renders chats as `AutoTokenizer` would on the model's export."""

    def __init__(self, trained: Trained, chat: Chat | None) -> None:
        self._tokenizer = trained.tokenizer
        self._bare = without_start_token(trained.tokenizer)
        self._special_ids = set(self._tokenizer.special_tokens.values())
        self.bos_token_id = self._tokenizer.bos
        self.eos_token_id = self._tokenizer.eod
        self.chat_template = chat.template if chat else None
        # A model that began on the hub expects its start token. Our own training adds none.
        self._start: list[int] = []
        if trained.source.is_imported:
            self._start = self._tokenizer.start

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids of a text, in which the spelling of a special token becomes its id."""
        if add_special_tokens:
            return self._start + self._tokenizer.encode(text, special=True)
        return self._bare.encode(text, special=True)

    def decode(self, ids: int | Sequence[int], skip_special_tokens: bool = False) -> str:
        """The text of one id or of several."""
        tokens = [ids] if isinstance(ids, int) else ids
        if skip_special_tokens:
            tokens = [token for token in tokens if token not in self._special_ids]
        return self._tokenizer.decode([token for token in tokens if token >= 0])

    def apply_chat_template(
        self,
        messages: list[Message],
        tokenize: bool,
        add_generation_prompt: bool,
        continue_final_message: bool,
    ) -> str:
        """Render a conversation with transformers' own code. lm-eval never has it tokenized."""
        assert not tokenize
        variables: dict[str, Any] = self._tokenizer.roles
        with bounded():
            rendered = render_jinja_template(
                [messages],
                chat_template=self.chat_template,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                **variables,
            )
        return rendered[0][0]  # the texts come before their masks, with one for each conversation
