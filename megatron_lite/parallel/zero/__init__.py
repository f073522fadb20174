"""The model's tensors: where each lies in the global model, and the store that owns its memory."""
