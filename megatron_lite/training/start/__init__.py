"""Where a run starts: its weights, its model, its tokenizer and any state to resume.

A start is settled in two steps, and each gives a `Start`:

1. `resolve.resolve_start` runs in each process alone, while the flags are read. It finds the
   source of the weights, and fills in the flags that the run inherits. Its docstring has the rule.
2. `confirm.confirm_start` runs once the ranks have met, and again after a rollback or at a phase
   transition. The ranks agree on one checkpoint, verify its files, and check that it fits.

`loading.load_start` then fills the model and the optimizer. It is the only part that needs torch.

Our checkpoints, Megatron-LM's and Hugging Face models differ only inside `readers`.
"""
