"""Data parallelism and ZeRO: the memory of weights, gradients and optimizer states.

| ZeRO stage | What the data-parallel ranks shard | File |
|---|---|---|
| 0 | nothing: gradients are all-reduced | `bucket.py` |
| 1 | master weights and optimizer states (Megatron's distributed optimizer) | `bucket.py` |
| 2 | the blocks' gradients as well | `fully_sharded.py` |
| 3 | the blocks' weights as well (FSDP) | `fully_sharded.py` |

With hybrid sharding (HSDP), each of several instances of the optimizer shards within itself, and
the shards' gradients are then all-reduced across the instances.

Read `store.py` and `bucket.py` first. `owners.py` is only for update rules such as Muon.

Rajbhandari et al., "ZeRO: Memory Optimizations Toward Training Trillion Parameter Models",
https://arxiv.org/abs/1910.02054
Zhao et al., "PyTorch FSDP: Experiences on Scaling Fully Sharded Data Parallel",
https://arxiv.org/abs/2304.11277
"""
