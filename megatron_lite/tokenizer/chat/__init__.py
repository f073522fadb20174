"""Conversations as ids, through a tokenizer's chat template, with a loss mask over the answers.

A marker, in this package, is a special token that the template wrote.
"""

from megatron_lite.tokenizer.chat.chat import DEFAULT_TEMPLATE, Chat
from megatron_lite.tokenizer.chat.encoding import common_length

__all__ = ["DEFAULT_TEMPLATE", "Chat", "common_length"]
