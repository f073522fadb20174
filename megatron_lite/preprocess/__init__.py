"""From a corpus to a dataset: sources, their records, workers, and output that is resumable."""
