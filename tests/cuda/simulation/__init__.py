"""What the simulated driver leaves out: values, and cuDNN. `values.py` is the way in."""
