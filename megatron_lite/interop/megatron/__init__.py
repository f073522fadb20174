"""Reading Megatron-LM's own checkpoints."""
