"""Reading Megatron-LM's own checkpoints, in its `torch` and `torch_dist` formats."""
