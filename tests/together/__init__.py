"""Features drawn at random, and tried together.

A draw trains on one process. It then trains half way on one layout, and goes on from there on
another. All three must give one curve, unless a run is refused before its first step.

`draws.py` makes a draw from a seed, with the flags of `models.py` and `layouts.py`.
`comparison.py` runs it.
"""
