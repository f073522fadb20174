"""Trying a recipe's layers before a run."""
