"""Tensor and sequence parallelism: the operators f and g, and the layers that are split."""
