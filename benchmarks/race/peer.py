"""The peer of the race: nanochat's published model and optimizer, in plain PyTorch, compiled.

python -m benchmarks.race.peer FOLDER [--layers 4 --hidden 128 --steps 500 --batch 8 --rate 1]

It prints its curve as JSON: the seconds of training, and the validation loss by then. The recipe
is that of nanochat at commit 92d63d4, https://github.com/karpathy/nanochat.
"""

import argparse
import json
import math
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.runtime.allocator import keep_freed_memory

LENGTH = 256
HEAD_SIZE = 64
ROPE_BASE = 100_000
LOGIT_CAP = 15
QUERY_AND_KEY_GAIN = 1.2
VALUE_GATE_INPUTS = 12
SMEAR_GATE_INPUTS = 24
WARMUP_STEPS = 40
DECAYING_SHARE = 0.65
FINAL_RATE = 0.05
MOMENTUM_RAMP_STEPS = 400
# Amsel et al., "The Polar Express" (2025), https://arxiv.org/abs/2505.16932
POLAR_EXPRESS = (
    (8.1565545, -22.4832929, 15.8787699),
    (4.0429299, -2.8089175, 0.5000178),
    (3.8916678, -2.7724842, 0.5060648),
    (3.2857537, -2.3681295, 0.4644902),
    (2.3465413, -1.7097828, 0.4232355),
)


def rms_norm(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:])


def uniform(*shape: int, std: float) -> nn.Parameter:
    bound = math.sqrt(3) * std
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """RoPE on [b, s, heads, d], where `angles` holds the cosines and the sines."""
    cos, sin = angles
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Layer(nn.Module):
    """A block, with its scales of the stream and of the first embedding."""

    def __init__(self, number: int, layers: int, hidden: int, vocabulary: int) -> None:
        super().__init__()
        std = hidden**-0.5
        self.matrices = nn.ParameterDict(
            {
                "query": uniform(hidden, hidden, std=std),
                "key": uniform(hidden, hidden, std=std),
                "value": uniform(hidden, hidden, std=std),
                "output": nn.Parameter(torch.zeros(hidden, hidden)),
                "up": uniform(4 * hidden, hidden, std=0.4 * std),
                "down": nn.Parameter(torch.zeros(hidden, 4 * hidden)),
            }
        )
        depth = number / max(layers - 1, 1)
        self.stream_scale = nn.Parameter(torch.tensor(1.15 - 0.10 * depth))
        self.embedding_scale = nn.Parameter(torch.tensor(0.20 - 0.15 * depth))
        self.value_table = None
        if (layers - number) % 2 == 1:
            self.value_table = uniform(vocabulary, hidden, std=std)
            gate = 0.02 * torch.rand(hidden // HEAD_SIZE, VALUE_GATE_INPUTS)
            self.matrices["value_gate"] = nn.Parameter(gate)

    def forward(self, x: Tensor, embedding: Tensor, tokens: Tensor, angles: Tensor) -> Tensor:
        x = self.stream_scale * x + self.embedding_scale * embedding
        x = x + self.attend(rms_norm(x), tokens, angles)
        features = F.linear(rms_norm(x), self.matrices["up"]).relu().square()
        return x + F.linear(features, self.matrices["down"])

    def attend(self, x: Tensor, tokens: Tensor, angles: Tensor) -> Tensor:
        """Causal attention over the whole sequence, as nanochat advises on CPUs."""
        q, k, v = (
            F.linear(x, self.matrices[name]).unflatten(-1, (-1, HEAD_SIZE))
            for name in ("query", "key", "value")
        )
        if self.value_table is not None:
            gate = F.linear(x[..., :VALUE_GATE_INPUTS], self.matrices["value_gate"])
            embeddings = F.embedding(tokens, self.value_table).view_as(v)
            v = v + 3 * gate.sigmoid().unsqueeze(-1) * embeddings
        q = QUERY_AND_KEY_GAIN * rms_norm(rotate(q, angles))
        k = QUERY_AND_KEY_GAIN * rms_norm(rotate(k, angles))
        heads = [each.transpose(1, 2) for each in (q, k, v)]
        y = F.scaled_dot_product_attention(*heads, is_causal=True)
        return F.linear(y.transpose(1, 2).flatten(2), self.matrices["output"])


class Model(nn.Module):
    """The GPT, from rows of [b, s + 1] tokens to their mean loss."""

    def __init__(self, layers: int, hidden: int, vocabulary: int) -> None:
        super().__init__()
        self.embedding = nn.Parameter(0.8 * torch.randn(vocabulary, hidden))
        self.output = nn.Parameter(0.001 * torch.randn(vocabulary, hidden))
        self.layers = nn.ModuleList(Layer(n, layers, hidden, vocabulary) for n in range(layers))
        self.smear_gate = nn.Parameter(0.02 * torch.rand(1, SMEAR_GATE_INPUTS))
        self.smear_scale = nn.Parameter(torch.tensor(0.0))
        self.backout_scale = nn.Parameter(torch.tensor(0.2))
        frequencies = ROPE_BASE ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
        angles = torch.outer(torch.arange(LENGTH), frequencies).unsqueeze(1)
        self.angles = torch.stack([angles.cos(), angles.sin()])

    def forward(self, rows: Tensor) -> Tensor:
        tokens = rows[:, :-1]
        embedding = rms_norm(F.embedding(tokens, self.embedding))
        previous = F.pad(embedding[:, :-1], (0, 0, 1, 0))
        gate = F.linear(embedding[..., :SMEAR_GATE_INPUTS], self.smear_gate).sigmoid()
        embedding = embedding + self.smear_scale * gate * previous

        x = middle = embedding
        for number, layer in enumerate(self.layers):
            x = layer(x, embedding, tokens, self.angles)
            if number == len(self.layers) // 2:
                middle = x
        logits = F.linear(rms_norm(x - self.backout_scale * middle), self.output)
        logits = LOGIT_CAP * torch.tanh(logits / LOGIT_CAP)
        return F.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


def adamw_for(model: Model, rate: float) -> torch.optim.AdamW:
    """AdamW for the tables and the scalars, each kind with its own rate, betas and decay."""
    table_rate = rate * math.sqrt(768 / model.embedding.shape[1])
    value_tables = [x.value_table for x in model.layers if x.value_table is not None]
    kinds = [
        ([model.output], 0.008 * table_rate, (0.8, 0.96), 0.01),
        ([model.embedding], 0.3 * table_rate, (0.8, 0.995), 0.001),
        (value_tables, 0.15 * table_rate, (0.8, 0.995), 0.01),
        ([x.stream_scale for x in model.layers], 0.005 * rate, (0.8, 0.95), 0.05),
        ([x.embedding_scale for x in model.layers], 0.5 * rate, (0.96, 0.95), 0.0),
        ([model.smear_gate, model.smear_scale, model.backout_scale], 0.2, (0.8, 0.95), 0.0),
    ]
    groups = [
        {"params": parameters, "peak": peak, "betas": betas, "weight_decay": decay}
        for parameters, peak, betas, decay in kinds
    ]
    return torch.optim.AdamW(groups, eps=1e-10, fused=True)


@torch.compile(dynamic=False, fullgraph=True)
def muon_step(
    weights: Tensor, gradients: Tensor, momenta: Tensor, variances: Tensor, settings: Tensor
) -> None:
    """NorMuon with cautious decay, on a stack of matrices of one shape."""
    rate, momentum, decay = settings
    rows, columns = weights.shape[1:]
    momenta.lerp_(gradients, 1 - momentum)
    update = F.normalize(gradients.lerp(momenta, momentum), dim=2, eps=1e-6)
    update = update / (1.01 * update.norm(dim=(1, 2), keepdim=True) + 1e-6)
    for a, b, c in POLAR_EXPRESS:
        if rows > columns:
            gram = update.mT @ update
            update = a * update + update @ (b * gram + c * gram @ gram)
        else:
            gram = update @ update.mT
            update = a * update + (b * gram + c * gram @ gram) @ update

    full_norm = math.sqrt(min(rows, columns))
    update = full_norm * F.normalize(update, dim=(1, 2), eps=1e-6)
    variances.lerp_(update.square().mean(2 if rows >= columns else 1, keepdim=True), 0.1)
    update = update * variances.clamp_min(1e-10).rsqrt()
    update = update.any(dim=(1, 2), keepdim=True) * full_norm * F.normalize(update, dim=(1, 2))
    agrees = update * weights >= 0
    weights -= rate * math.sqrt(max(1, rows / columns)) * (update + decay * agrees * weights)


class Muon:
    """Muon for the layers' matrices, which become views of one stack for each shape."""

    def __init__(self, model: Model) -> None:
        by_shape: dict[torch.Size, list[nn.Parameter]] = {}
        for layer in model.layers:
            for matrix in layer.matrices.values():
                by_shape.setdefault(matrix.shape, []).append(matrix)
        self.stacks = []
        for (rows, columns), matrices in by_shape.items():
            weights = torch.stack(matrices).detach()
            for matrix, view in zip(matrices, weights, strict=True):
                matrix.data = view
            neurons = (rows, 1) if rows >= columns else (1, columns)
            variances = torch.zeros(len(matrices), *neurons)
            self.stacks.append((matrices, weights, torch.zeros_like(weights), variances))

    @torch.no_grad()
    def step(self, rate: float, momentum: float, decay: float) -> None:
        settings = torch.tensor([rate, momentum, decay])
        for matrices, weights, momenta, variances in self.stacks:
            gradients = torch.stack([matrix.grad for matrix in matrices])
            muon_step(weights, gradients, momenta, variances, settings)


def schedules(step: int, steps: int) -> tuple[float, float, float]:
    """The share of the peak rate, Muon's momentum, and the share of its weight decay."""
    decayed = max(0.0, 1 - (steps - step) / (DECAYING_SHARE * steps))
    rate = 1 - (1 - FINAL_RATE) * decayed
    if step < WARMUP_STEPS:
        rate = (step + 1) / WARMUP_STEPS
    momentum = 0.97 - 0.07 * decayed
    if step < MOMENTUM_RAMP_STEPS:
        momentum = 0.85 + 0.12 * step / MOMENTUM_RAMP_STEPS
    return rate, momentum, (1 + math.cos(math.pi * step / steps)) / 2


def rows_of(path: Path) -> Tensor:
    """A file's tokens in rows of LENGTH + 1, so that each token is a label once."""
    tokens = torch.from_numpy(np.fromfile(path, "<u2").astype(np.int64))
    return tokens.unfold(0, LENGTH + 1, LENGTH)


def train(args: argparse.Namespace) -> list[tuple[float, float]]:
    """Train, and return the curve. Validation and the first step, which compiles, are not timed."""
    keep_freed_memory(torch.device("cpu"))
    torch.manual_seed(args.seed)
    rows = rows_of(args.folder / "train.bin")
    validation = rows_of(args.folder / "val.bin")
    batches = torch.randperm(len(rows))[: args.steps * args.batch].view(args.steps, args.batch)
    model = Model(args.layers, args.hidden, args.vocabulary)
    loss_of = torch.compile(model, dynamic=False)
    adamw = adamw_for(model, args.rate)
    muon = Muon(model)

    curve = []
    seconds = 0.0
    for step, batch in enumerate(batches):
        start = time.process_time()
        loss_of(rows[batch]).backward()
        rate, momentum, decay = schedules(step, args.steps)
        for group in adamw.param_groups:
            group["lr"] = rate * group["peak"]
        adamw.step()
        muon.step(0.02 * args.rate * rate, momentum, args.decay * decay)
        model.zero_grad()
        if step > 0:
            seconds += time.process_time() - start
        if (step + 1) * args.points // args.steps > step * args.points // args.steps:
            with torch.no_grad():
                total = sum(len(part) * float(model(part)) for part in validation.split(8))
            curve.append((seconds, total / len(validation)))
    return curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with train.bin and val.bin")
    parser.add_argument("--vocabulary", type=int, default=4096)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--hidden", type=int, default=128)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--rate", type=float, default=1.0, help="times nanochat's base rates")
    parser.add_argument("--decay", type=float, default=0.28, help="Muon's weight decay at first")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--points", type=int, default=1, help="how often to validate")
    print(json.dumps(train(parser.parse_args())))


if __name__ == "__main__":
    main()
