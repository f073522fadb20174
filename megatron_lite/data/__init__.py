"""Token datasets: their files, and the order in which training reads them, which is Megatron's.

The way from the flags to a batch:

1. `paths` turns the flags into the datasets and weights of each split.
2. `sources` opens each dataset, which is `indexed` (.bin and .idx) or `flat` (shards of bare ids).
3. `shares` and `resuming` make a `plan` for each split, which a checkpoint stores.
4. `samples` follows the plan: `blend` picks a source, and `order` or `packing` picks its tokens.

`datasets.open_datasets` takes these steps. Only the cyclic order imports torch.
"""
