"""Temporary re-exports. Delete this file once its importers name the new modules."""

from megatron_lite.optim.adamw import AdamW
from megatron_lite.optim.apex_adamw import require_apex
from megatron_lite.optim.step import Step
from megatron_lite.optim.update_rule import UpdateRule, name_of

__all__ = ["AdamW", "Step", "UpdateRule", "name_of", "require_apex"]
