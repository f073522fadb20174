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

WIDTH, LAYERS, REACH, SEQ_LENGTH, BATCH = 128, 2, 8, 64, 8


class Block(nn.Module):
    def __init__(self, groups: Groups) -> None:
        super().__init__()
        self.mix = nn.Conv1d(WIDTH, WIDTH, REACH, groups=WIDTH)  # whole on every rank
        self.norm = nn.LayerNorm(WIDTH)
        self.up = ColumnParallelLinear(WIDTH, 4 * WIDTH, groups)
        self.down = RowParallelLinear(4 * WIDTH, WIDTH, groups)

    def forward(self, x: Tensor) -> Tensor:  # [b, s, width]
        past = self.mix(F.pad(x.mT, (REACH - 1, 0))).mT
        return x + self.down(F.gelu(self.up(self.norm(x + past))))


class Model(nn.Module):
    def __init__(self, vocab_size: int, groups: Groups) -> None:
        super().__init__()
        self.embedding = VocabParallelEmbedding(vocab_size, WIDTH, groups)
        self.blocks = nn.Sequential(*(Block(groups) for _ in range(LAYERS)), nn.LayerNorm(WIDTH))

    def forward(self, samples: Tensor) -> Tensor:  # [b, s + 1] -> the mean loss
        return self.embedding.loss(self.blocks(self.embedding(samples[:, :-1])), samples[:, 1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-path", required=True)
    parser.add_argument("--vocab-size", type=int, default=50_257)
    parser.add_argument("--tensor", type=int, default=1, help="ranks that share each matrix")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    with parallel_groups(tensor_model_parallel_size=args.tensor) as groups:
        torch.manual_seed(0)
        model = Model(args.vocab_size, groups)
        optimizer = DistributedOptimizer(model, groups, weight_decay=0.1)
        rate = learning_rate_schedule(train_iters=args.steps, lr=3e-3, lr_decay_style="cosine")
        dataset = GPTDataset(
            args.data_path,
            samples=args.steps * BATCH,
            seq_length=SEQ_LENGTH,
            vocab_size=args.vocab_size,
        )
        mine = range(groups.data_rank, len(dataset), groups.data_size)
        loader = torch.utils.data.DataLoader(dataset, BATCH // groups.data_size, sampler=mine)
        for step, samples in enumerate(loader):
            loss = model(samples.to(groups.device))
            loss.backward()
            norm = optimizer.step(rate(step))
            loss = groups.average(loss)
            if groups.rank == 0 and step % 10 == 0:
                print(f"step {step}: loss {loss:.4f}, gradient norm {norm:.4f}")


if __name__ == "__main__":
    main()
