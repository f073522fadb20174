"""Reading a tokenizer's folder without transformers, if that would take tokenizer.json as it is.

Importing transformers takes longer than tokenizing several megabytes. The folders that our own
tools write need none of its rules, so they are recognised here, and any other is left to it.
"""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from megatron_lite.tokenizer.extras import import_extra

if TYPE_CHECKING:
    import tokenizers

# The keys of a tokenizer_config.json that, whatever their values, change no id.
_INERT_SETTINGS = {
    "tokenizer_class",
    "clean_up_tokenization_spaces",
    "model_input_names",
    "model_max_length",
}
_INERT_IF_FALSE = ("add_bos_token", "add_eos_token", "add_prefix_space")


def plain_tokenizer(
    description: str, settings: Mapping[str, Any], roles: tuple[str, ...]
) -> "tokenizers.Tokenizer | None":
    """The tokenizer of a tokenizer.json, or None if transformers might change it by `settings`.

    `roles` are the keys of the settings that name special tokens.
    """
    known = {*_INERT_SETTINGS, *_INERT_IF_FALSE, *roles, "added_tokens_decoder", "chat_template"}
    if settings.keys() - known or any(settings.get(key) for key in _INERT_IF_FALSE):
        return None
    if not isinstance(settings.get("chat_template", ""), str):
        return None

    library = import_extra("tokenizers", "HuggingFaceTokenizer")
    model = library.Tokenizer.from_str(description)
    if model.padding or model.truncation or not _has_named_tokens(model, settings, roles):
        return None

    # transformers gives this to a tokenizer that has no post-processor.
    identity = library.processors.TemplateProcessing(single="$A:0", pair="$A:0 $B:1")
    if model.post_processor is None:
        model.post_processor = identity
    adds_nothing = _state_of(model.post_processor) == _state_of(identity)
    return model if adds_nothing else None


def _has_named_tokens(
    model: "tokenizers.Tokenizer", settings: Mapping[str, Any], roles: tuple[str, ...]
) -> bool:
    """Whether each token that the settings name is already an added token, in that very form."""
    added = {
        str(number): token.__getstate__()
        for number, token in model.get_added_tokens_decoder().items()
    }
    special = [token["content"] for token in added.values() if token["special"]]
    has_roles = all(settings.get(role) in [None, *special] for role in roles)
    return has_roles and settings.get("added_tokens_decoder", added) == added


def _state_of(processor: Any) -> object:
    return json.loads(processor.__getstate__())
