"""The GPT model, built from a `ModelSpec`, with a file for each of its parts.

Activations are [s, b, h]: sequence, batch, hidden. Between blocks a rank holds s / slices of the
sequence, where `slices` counts the context ranks and, with sequence parallelism, the tensor ranks.
"""
