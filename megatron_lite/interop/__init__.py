"""Hugging Face's and Megatron-LM's models, in and out."""
