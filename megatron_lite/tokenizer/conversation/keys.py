"""The keys of records and messages that are refused or passed over, each with the reason."""

import re
from typing import Any

from megatron_lite.tokenizer.base import UnencodableText
from megatron_lite.tokenizer.conversation.values import is_blank

TEXT_ALONE = "the model reads no images, audio or video"
PREFERENCES = "it is preference data, and --sft would only imitate"

_REFUSED = {
    TEXT_ALONE: re.compile(r"(input_)?(image|img|audio|video)s?(_(url|path|file)s?)?"),
    PREFERENCES: re.compile(
        r"(chosen|rejected)(_(response|messages|answer))?|(non_)?preferred_output|kto_tag"
    ),
    "the loss takes an answer whole or not at all": re.compile(
        r"train(ing)?_details?|(loss|sample)_(scale|weight)s?|(completion|assistant)_masks?"
    ),
    "a dataset has one template, which --chat-template gives": re.compile(r"chat_template"),
}
_METADATA = re.compile(
    r"(.*_)?(id|uuid|idx|index|hash|source|url|date|time|timestamp|count|tokens|lang|language)"
    r"|meta|metadata|dataset|subset|split|category|domain|topic|tags|license|model|created(_at)?"
    r"|annotations|logprobs|finish_reason|parallel_tool_calls|tool_choice|unnamed: \d+|__.*__|"
)


def refuse_unusable(fields: dict[str, Any], owner: str) -> None:
    """Refuse a record or a message with a key whose meaning fine-tuning here cannot honor."""
    for key, value in fields.items():
        for reason, pattern in _REFUSED.items():
            if pattern.fullmatch(key) and not is_blank(value):
                raise refusal(owner, key, reason)


def refusal(owner: str, key: str, reason: str) -> UnencodableText:
    """The error for a key that cannot be used, with the flag that would leave it out."""
    return UnencodableText(
        f"{owner} has the key {key!r}: {reason} (--ignore-keys {key} goes on without it)"
    )


def is_metadata(key: str) -> bool:
    """Whether a key only describes its record or message, so that nothing is lost without it."""
    return bool(_METADATA.fullmatch(key))
