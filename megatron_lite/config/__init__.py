"""Frozen settings. Each field of these dataclasses is the one declaration of a flag."""
