"""Reading Hugging Face's and Megatron-LM's models, and exporting ours to Hugging Face."""
