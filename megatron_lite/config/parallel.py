"""The names of the pipeline schedules, and the stages of ZeRO."""

ONE_F_ONE_B = "1f1b"
ZERO_BUBBLE = "zero-bubble"
ZERO_BUBBLE_V = "zero-bubble-v"

# What the data ranks shard among themselves. Each stage includes those before it.
# Rajbhandari et al., "ZeRO" (2019), https://arxiv.org/abs/1910.02054
SHARDS_OPTIMIZER = 1
SHARDS_GRADIENTS = 2
SHARDS_WEIGHTS = 3
