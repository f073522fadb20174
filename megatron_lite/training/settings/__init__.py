"""A run's command line, joined with what it inherits, checked and frozen as `Settings`.

Nothing here imports torch, unless a recipe does, and every rank gets the same answer.
"""

from megatron_lite.training.settings.definition import Settings
from megatron_lite.training.settings.reading import read_settings, settings_from

__all__ = ["Settings", "read_settings", "settings_from"]
