"""Using a trained model in one process: loading it, generating text, and scoring text."""
