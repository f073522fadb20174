"""Reading a record of fine-tuning data as a conversation, in one form for all its sources.

The sources are OpenAI's, ShareGPT's, Alpaca's and TRL's forms. A key that could change the
conversation is used or refused by name, and any other that is not plainly metadata is reported.
"""

from megatron_lite.tokenizer.conversation.messages import Message, holds_messages
from megatron_lite.tokenizer.conversation.records import Conversation, read_conversation, texts_of

__all__ = ["Conversation", "Message", "holds_messages", "read_conversation", "texts_of"]
