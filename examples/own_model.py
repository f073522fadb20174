"""Train a model of your own with the library's parts: here, convolutions in place of attention.

python tools/torchrun.py --nproc-per-node 2 examples/own_model.py \\
    --data-path data/corpus_text_document --tensor 2
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.api import (
    ColumnParallelLinear,
    DistributedOptimizer,
    GPTDataset,
    Groups,
    RowParallelLinear,
    VocabParallelEmbedding,
    learning_rate_schedule,
    parallel_groups,
)

WIDTH = 128
LAYERS = 2
KERNEL_SIZE = 8  # the tokens that a convolution sees
SEQ_LENGTH = 64
BATCH = 8  # samples in a step, over all data-parallel ranks


class Block(nn.Module):
    """A causal depthwise convolution, followed by a tensor-parallel MLP."""

    def __init__(self, groups: Groups) -> None:
        super().__init__()
        self.mix = nn.Conv1d(WIDTH, WIDTH, KERNEL_SIZE, groups=WIDTH)  # replicated on every rank
        self.norm = nn.LayerNorm(WIDTH)
        self.up = ColumnParallelLinear(WIDTH, 4 * WIDTH, groups)
        self.down = RowParallelLinear(4 * WIDTH, WIDTH, groups)

    def forward(self, x: Tensor) -> Tensor:  # [b, s, width]
        # Padding on the left keeps a token from seeing those after it.
        padded = F.pad(x.mT, (KERNEL_SIZE - 1, 0))
        past = self.mix(padded).mT
        hidden = F.gelu(self.up(self.norm(x + past)))
        return x + self.down(hidden)


class Model(nn.Module):
    """A convolutional language model, whose output projection is tied to its embedding."""

    def __init__(self, vocab_size: int, groups: Groups) -> None:
        super().__init__()
        self.embedding = VocabParallelEmbedding(vocab_size, WIDTH, groups)
        blocks = [Block(groups) for _ in range(LAYERS)]
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm(WIDTH))

    def forward(self, samples: Tensor) -> Tensor:  # [b, s + 1] -> the mean loss
        tokens = samples[:, :-1]
        labels = samples[:, 1:]
        hidden = self.blocks(self.embedding(tokens))
        return self.embedding.loss(hidden, labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-path", required=True, help="the prefix of a .bin and .idx pair")
    parser.add_argument("--vocab-size", type=int, default=50_257, help="tokens in the vocabulary")
    parser.add_argument("--tensor", type=int, default=1, help="the tensor-parallel size")
    parser.add_argument("--steps", type=int, default=100, help="steps to train for")
    args = parser.parse_args()

    with parallel_groups(tensor_model_parallel_size=args.tensor) as groups:
        torch.manual_seed(0)
        model = Model(args.vocab_size, groups)
        optimizer = DistributedOptimizer(model, groups, weight_decay=0.1)
        lr_at = learning_rate_schedule(train_iters=args.steps, lr=3e-3, lr_decay_style="cosine")
        dataset = GPTDataset(
            args.data_path,
            samples=args.steps * BATCH,
            seq_length=SEQ_LENGTH,
            vocab_size=args.vocab_size,
        )
        # Each data-parallel rank reads its own share of every batch.
        indices = range(groups.data_rank, len(dataset), groups.data_size)
        loader = torch.utils.data.DataLoader(dataset, BATCH // groups.data_size, sampler=indices)
        for step, samples in enumerate(loader):
            loss = model(samples.to(groups.device))
            loss.backward()
            grad_norm = optimizer.step(lr_at(step))
            loss = groups.average(loss)
            if groups.rank == 0 and step % 10 == 0:
                print(f"step {step}: loss {loss:.4f}, gradient norm {grad_norm:.4f}")


if __name__ == "__main__":
    main()
