"""A temporary re-export, until its importers have moved."""

from megatron_lite.checkpoint.migrations.model_flags import spec_of_stored_flags

__all__ = ["spec_of_stored_flags"]
