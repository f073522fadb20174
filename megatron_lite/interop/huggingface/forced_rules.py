"""The rules for splitting text that `AutoTokenizer` forces on the tokenizer of some families.

For those, it takes only the vocabulary and the merges from tokenizer.json. A tokenizer with other
rules then gives other ids in transformers than it gave in training.
"""

from dataclasses import dataclass
from typing import Any

from megatron_lite.limits import parse_json

Rules = dict[str, Any]  # the sections of a tokenizer.json that prepare a text for the merges


@dataclass(frozen=True)
class ForcedRules:
    """Qwen's rules: NFC, and then byte-level BPE within words."""

    words: str  # a regular expression
    # The source's own tokenizer is exported even with other rules, which the source had too.
    spares_source: bool = False

    def are_followed_by(self, tokenizer_json: bytes) -> bool:
        """Whether a tokenizer.json already has these rules."""
        content = parse_json(tokenizer_json)
        steps = (content.get("pre_tokenizer") or {}).get("pretokenizers", [])
        return (
            content.get("normalizer") == {"type": "NFC"}
            and [step["type"] for step in steps] == ["Split", "ByteLevel"]
            and steps[0]["pattern"] == {"Regex": self.words}
            and steps[0]["behavior"] == "Isolated"
            and not steps[0]["invert"]
            and not steps[1].get("use_regex", True)
            and content["model"].get("type") == "BPE"
            and not content["model"].get("ignore_merges")
        )

    def spares(self, tokenizer_json: bytes, source_rules: Rules) -> bool:
        """Whether a tokenizer with other rules is exported all the same, as the source's own."""
        return self.spares_source and rules_of(tokenizer_json) == source_rules


def rules_of(tokenizer_json: bytes) -> Rules:
    """The rules in a tokenizer.json."""
    content = parse_json(tokenizer_json)
    return {section: content.get(section) for section in ("normalizer", "pre_tokenizer")}
