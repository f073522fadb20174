"""The trial of a recipe's layers before a run, so that none trains wrongly in silence.

regions.py    finds the plain parameters whose gradients the tensor ranks must sum
layers.py     the trial itself, which only checks
runner.py     runs one layer on a short sample, unsplit or split
leaks.py      probes for a dependence on later tokens or on other passes
links.py      stands in for the layers that it receives tensors from, and sends them to
refusals.py   the errors
"""
