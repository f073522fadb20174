"""Reading the data's state from checkpoints of formats 1 and 2.

Those formats pack a phase's read options into one string under "kind", as in "indexed 32 sft".
"""

from collections.abc import Mapping
from typing import Any

from megatron_lite.arguments.flags.data import TOKEN_BITS


def migrate_phase(phase: Mapping[str, Any]) -> dict[str, Any]:
    """A stored phase with its read options as fields under "options", in place of a "kind"."""
    migrated = dict(phase)
    if "kind" not in migrated:
        return migrated
    kind, *words = migrated.pop("kind").split(" ")
    stated_bits = [bits for bits in TOKEN_BITS if str(bits) in words]
    migrated["options"] = {
        "kind": kind,
        "token_bits": stated_bits[0] if stated_bits else 0,
        "sft": "sft" in words,
        "unpacked": "unpacked" in words,
    }
    return migrated
