"""Pretrain GPT models from Megatron-LM's flags and data files, on CPUs or GPUs."""

__version__ = "0.3.0"
