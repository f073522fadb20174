"""The arithmetic: fast kernels that know nothing of ranks or collectives.

`plain.py` says what they compute, in plain PyTorch, and the tests compare them with it.
"""
