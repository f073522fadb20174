"""The steps that bring an older manifest up to the current format as it is read.

A step says what stored values meant, so it must not follow later changes of the code. A new format
adds one step here. Each edits parsed JSON in place, and its result is validated afterwards.
"""

from typing import Any

import msgspec

from megatron_lite.checkpoint.migrations.model_flags import spec_of_stored_flags
from megatron_lite.checkpoint.migrations.read_options import unpack_read_options


def migrate(sections: dict[str, Any], version: int) -> None:
    """Rewrite the sections of a manifest of format `version` into the current format, in place."""
    if version < 2:
        _from_1_to_2(sections)
    if version < 3:
        _from_2_to_3(sections)


def _from_1_to_2(sections: dict[str, Any]) -> None:
    """Give each tensor its own rule and states. Format 1 knows only AdamW, and no recipes."""
    states = sections.pop("states")
    for tensor in sections["tensors"].values():
        tensor["rule"] = "AdamW"
        tensor["states"] = states
    progress = sections["progress"]
    progress["optimizer_steps"] = progress.pop("adam_steps")
    sections["has_optimizer_states"] = len(states) > 1
    sections["recipe"] = None


def _from_2_to_3(sections: dict[str, Any]) -> None:
    """Turn the model's flags into a spec, and each phase's packed read options into fields."""
    spec = spec_of_stored_flags(sections.pop("architecture"))
    sections["model"] = msgspec.to_builtins(spec)

    for name, phases in sections["data"].items():
        if name not in ("stretches", "custom"):
            for phase in phases:
                phase["options"] = unpack_read_options(phase.pop("kind"))

    # These two sections are optional in format 2, and required in format 3.
    if "run" not in sections and "health" not in sections:
        sections["run"] = ""
        sections["health"] = {
            "losses": [],
            "norms": [],
            "rollbacks": [],
            "best": None,
            "last_batch": None,
            "good": None,
            "on_trial": None,
        }
