"""Checkpoints that any layout can load, and that no kill can leave half written."""
