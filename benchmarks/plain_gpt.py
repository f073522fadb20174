"""GPT-2 in the manner of nanoGPT: torch's own layers and attention, and nothing else."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.rows import Row


class Block(nn.Module):
    """A pre-norm transformer block."""

    def __init__(self, row: Row) -> None:
        super().__init__()
        hidden = row.hidden
        self.heads = row.heads
        self.dropout = row.dropout
        self.qkv = nn.Sequential(nn.LayerNorm(hidden), nn.Linear(hidden, 3 * hidden))
        self.projection = nn.Sequential(nn.Linear(hidden, hidden), nn.Dropout(row.dropout))
        self.mlp = nn.Sequential(
            nn.LayerNorm(hidden),
            nn.Linear(hidden, 4 * hidden),
            nn.GELU(),
            nn.Linear(4 * hidden, hidden),
            nn.Dropout(row.dropout),
        )

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(x).unflatten(2, (3, self.heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # each is [batch, heads, sequence, head size]
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout, is_causal=True)
        x = x + self.projection(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class PlainGPT(nn.Module):
    """GPT-2 with tied embeddings. It is called as transformers' models are, and gives the loss."""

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
        x = self.words(input_ids) + self.positions
        x = self.layers(x)
        logits = F.linear(x, self.words.weight)
        next_tokens = labels.roll(shifts=-1, dims=1)
        return {"loss": F.cross_entropy(logits.flatten(0, 1), next_tokens.flatten())}
