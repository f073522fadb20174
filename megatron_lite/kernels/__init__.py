"""The fast kernels. Each has a plain PyTorch twin in `plain.py`, which its tests compare it to."""
