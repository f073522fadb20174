"""One training step: its passes in the pipeline's order, and its update, plainly or as graphs."""
