"""Temporary re-exports, until their importers have moved."""

from megatron_lite.checkpoint.format import MANIFEST, TEMPORARY, Manifest
from megatron_lite.checkpoint.reading import Checkpoint, Damaged

__all__ = ["MANIFEST", "TEMPORARY", "Checkpoint", "Damaged", "Manifest"]
