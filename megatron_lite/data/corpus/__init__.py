"""From a corpus to a dataset: its sources, their records, the workers and the output."""
