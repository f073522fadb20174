"""Matmuls in FP8. Nothing here runs without --fp8-format, so a first reading can skip it.

    modes.py    what a layer's FP8 mode means
    casts.py    scaling and rounding the operands
    matmul.py   one matmul of two FP8 operands
    linear.py   a linear layer's three matmuls
    grouped.py  those of a mixture of experts

The formats: Micikevicius et al., "FP8 Formats for Deep Learning", https://arxiv.org/abs/2209.05433
"""
