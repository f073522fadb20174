"""Import and export of Hugging Face models. Begin with `families.py`, the table that both read."""
