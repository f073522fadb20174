"""The flags of `pretrain_gpt.py`: a frozen dataclass for each section of its `--help`."""
