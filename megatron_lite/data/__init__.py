"""Token datasets: writing them, and reading them in Megatron's order. No torch here."""
