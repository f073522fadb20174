"""Update rules and the optimizer that runs them, the loss scaler, and the learning rate."""
