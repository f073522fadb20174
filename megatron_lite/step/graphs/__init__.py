"""CUDA graphs: a training step is captured once, and then replayed at little cost to the host."""
