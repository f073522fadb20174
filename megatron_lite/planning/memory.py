"""Temporary re-export of `Workload`, which lives in `workload.py`."""

from megatron_lite.planning.workload import Workload

__all__ = ["Workload"]
