"""Ranks, their groups, and the collectives of each kind of parallelism."""
