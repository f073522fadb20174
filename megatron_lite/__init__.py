"""Pretrain GPT models from Megatron-LM's flags and data files, on CPUs or GPUs."""
