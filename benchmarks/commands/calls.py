"""Small programs around the calls of `megatron_lite.api`. `peers.py` has a twin of each."""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from megatron_lite import api


@torch.inference_mode()
def load(folder: str) -> None:
    """Load a model and run one token, since a loader that maps its file has read nothing yet."""
    print(api.load(folder)(torch.tensor([[1]])).sum())


def backward(folder: str, batch: str, length: str) -> None:
    model = api.load(folder)
    ids = torch.arange(int(batch) * int(length)).view(int(batch), -1) % 1000
    loss = F.cross_entropy(model(ids).flatten(0, 1), ids.roll(-1, 1).flatten())
    loss.backward()
    print(loss.item())


def sample(folder: str, prompts: str, tokens: str) -> None:
    lines = Path(prompts).read_text().splitlines()
    print(api.load(folder).generate(lines, int(tokens), top_p=0.9, ignore_eod=True))


def chat(folder: str, conversations: str, template: str, tokens: str) -> None:
    with open(conversations) as file:
        questions = [json.loads(line)["messages"][:-1] for line in file]
    model = api.load(folder, chat_template=template)
    print(model.chat(questions, int(tokens), temperature=0, ignore_eod=True))


def encode_and_decode(folder: str, text: str) -> None:
    tokenizer = api.load(folder).tokenizer
    ids = tokenizer.encode(Path(text).read_text())
    print(len(ids), len(tokenizer.decode(ids)))


def read_samples(prefix: str, samples: str, length: str, vocab_size: str) -> None:
    dataset = api.GPTDataset(
        prefix, samples=int(samples), seq_length=int(length), vocab_size=int(vocab_size)
    )
    print(sum(len(batch) for batch in torch.utils.data.DataLoader(dataset, 16)))


def own_loop(vocab_size: str, hidden: str, layers: str) -> None:
    """Take five steps with the parallel layers, and save and restore the optimizer's state."""
    width = int(hidden)
    with api.parallel_groups() as groups:
        embedding = api.VocabParallelEmbedding(int(vocab_size), width, groups)
        blocks = nn.ModuleList()
        for _ in range(int(layers)):
            up = api.ColumnParallelLinear(width, 4 * width, groups)
            down = api.RowParallelLinear(4 * width, width, groups)
            blocks.append(nn.Sequential(nn.LayerNorm(width), up, nn.GELU(), down))
        optimizer = api.DistributedOptimizer(nn.ModuleList([embedding, blocks]), groups)
        for ids in torch.randint(int(vocab_size), (5, 2, 65)):
            x = embedding(ids[:, :-1])
            for block in blocks:
                x = x + block(x)
            embedding.loss(x, ids[:, 1:]).backward()
            optimizer.step(1e-4)
        torch.save(optimizer.state_dict(), "out.pt")
        optimizer.load_state_dict(torch.load("out.pt"))
