"""GPT-2 in the manner of nanoGPT: torch's own layers and attention, and nothing else."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.rows import Row


class Block(nn.Module):
    def __init__(self, row: Row) -> None:
        super().__init__()
        h, self.heads, self.dropout = row.hidden, row.heads, row.dropout
        self.qkv = nn.Sequential(nn.LayerNorm(h), nn.Linear(h, 3 * h))
        self.projection = nn.Sequential(nn.Linear(h, h), nn.Dropout(row.dropout))
        self.mlp = nn.Sequential(
            nn.LayerNorm(h), nn.Linear(h, 4 * h), nn.GELU(), nn.Linear(4 * h, h),
            nn.Dropout(row.dropout),
        )  # fmt: skip

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout, is_causal=True)
        x = x + self.projection(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class PlainGPT(nn.Module):
    def __init__(self, row: Row) -> None:
        super().__init__()
        self.words = nn.Embedding(row.vocabulary, row.hidden)
        self.positions = nn.Parameter(torch.empty(row.sequence, row.hidden))
        blocks = (Block(row) for _ in range(row.layers))
        self.layers = nn.Sequential(nn.Dropout(row.dropout), *blocks, nn.LayerNorm(row.hidden))
        for weight in self.parameters():
            if weight.dim() == 2:
                nn.init.normal_(weight, std=0.02)

    def forward(self, input_ids: Tensor, labels: Tensor) -> dict[str, Tensor]:
        logits = F.linear(self.layers(self.words(input_ids) + self.positions), self.words.weight)
        return {"loss": F.cross_entropy(logits.flatten(0, 1), labels.roll(-1, 1).flatten())}
