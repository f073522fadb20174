"""Plain, frozen descriptions of a model and of how it is trained. Nothing here imports torch."""
