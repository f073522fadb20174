"""Hugging Face models, both ways: their configurations, and their names for our tensors."""
