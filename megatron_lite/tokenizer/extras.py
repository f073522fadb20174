"""Importing a library that only an optional extra of the package installs."""

import importlib
from types import ModuleType

from megatron_lite.messages import UserError


def import_extra(module: str, purpose: str, extra: str = "data") -> ModuleType:
    """Import an optional library, or say that `purpose` needs it and how to install its extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{purpose} needs {module} ({error}); run: pip install 'megatron_lite[{extra}]'"
        ) from None
