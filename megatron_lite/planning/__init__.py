"""Estimates of what a run will cost: parameters, FLOPs, memory, traffic and step time.

Start at `workload.py`. A `Workload` is a run on one layout, and `rank_memory.py`, `traffic.py` and
`timing.py` each estimate one of its costs. `search.py` compares the layouts of a cluster.
"""
