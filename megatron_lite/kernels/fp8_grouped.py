"""Temporary re-exports of `kernels/fp8/grouped.py`, to be deleted once its importers have moved."""

from megatron_lite.kernels.fp8.grouped import matmul, weight_gradients

__all__ = ["matmul", "weight_gradients"]
