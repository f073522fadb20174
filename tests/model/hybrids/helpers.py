"""Flags of tiny hybrids."""

DELTA_NET_SIZES = """--linear-num-key-heads 2 --linear-num-value-heads 4 --linear-key-head-dim 8
    --linear-value-head-dim 6"""
MAMBA_SIZES = "--mamba-num-heads 8 --mamba-head-dim 4 --mamba-num-groups 2 --mamba-state-dim 6"
RECURRENT_SIZES = f"{DELTA_NET_SIZES} {MAMBA_SIZES}"
DELTA_NET = f"--experimental-attention-variant gdn {DELTA_NET_SIZES}"
