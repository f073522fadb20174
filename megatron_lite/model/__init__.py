"""Megatron's GPT, and the Llama family by its flags."""
