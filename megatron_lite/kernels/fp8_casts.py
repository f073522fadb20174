"""Temporary alias of `kernels/fp8/casts.py`, to be deleted once its importers have moved."""

import sys

from megatron_lite.kernels.fp8 import casts
from megatron_lite.kernels.fp8.casts import WeightCasts, reusing

__all__ = ["WeightCasts", "reusing"]
sys.modules[__name__] = casts
