"""Where a run's figures go: the progress bar, TensorBoard, Weights & Biases and traces."""
