"""Adam over gradient buckets, the loss scaler and the learning-rate schedule."""
