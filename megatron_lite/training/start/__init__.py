"""Where a run starts: its weights, its model, its tokenizer and any state to resume."""
