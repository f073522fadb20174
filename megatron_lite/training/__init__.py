"""Setting up a run, and the parts of its loop: batches, evaluation, guards, saves and the log."""
