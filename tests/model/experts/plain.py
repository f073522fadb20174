"""A model with experts and multi-token prediction, straight from the formulas, on whole tensors."""

import math
from collections import defaultdict

import torch
import torch.nn.functional as F

from megatron_lite.kernels.plain import attend


class Plain:
    """GELU with biases, RMSNorm, no positions, and the top 2 by a softmax."""

    def __init__(self, weights, capacity=None, policy="probs", slices=1):
        self.weights = {name: x.clone().requires_grad_() for name, x in weights.items()}
        self.capacity, self.policy, self.slices = capacity, policy, slices
        self.scores, self.dropped = defaultdict(list), []

    def linear(self, name, x, expert=...):
        weight, bias = (self.weights.get(f"{name}.{kind}") for kind in ("weight", "bias"))
        return x @ weight[expert].T + (0 if bias is None else bias[expert])

    def norm(self, name, x):
        return x * (x.square().mean(-1, True) + 1e-5).rsqrt() * self.weights[f"{name}.weight"]

    def mlp(self, name, x, expert=...):
        inner = F.gelu(self.linear(f"{name}.up", x, expert), approximate="tanh")
        return self.linear(f"{name}.down", inner, expert)

    def mixture(self, name, x):
        logits = self.linear(f"{name}.router", x)
        self.scores[name].append(logits.softmax(-1).flatten(0, 1))
        best = logits.topk(2)
        gates = torch.zeros_like(logits).scatter(-1, best.indices, best.values.softmax(-1))
        if self.capacity:
            gates = gates * torch.cat([self.kept(part) for part in gates.chunk(self.slices)])
        experts = range(logits.shape[-1])
        y = sum(gates[..., e, None] * self.mlp(f"{name}.experts", x, e) for e in experts)
        if f"{name}.shared.up.weight" in self.weights:
            y = y + self.mlp(f"{name}.shared", x) * self.linear(f"{name}.shared_gate", x).sigmoid()
        return y

    def kept(self, gates):
        flat = gates.detach().flatten(0, 1)
        kept, room = (
            torch.zeros_like(flat),
            math.ceil(self.capacity * 2 * len(flat) / flat.shape[1]),
        )
        for expert, column in enumerate(flat.T.tolist()):
            tokens = [n for n, weight in enumerate(column) if weight]
            if self.policy == "probs":
                tokens.sort(key=lambda n, column=column: -column[n])
            kept[tokens[:room], expert] = 1
        self.dropped.append(1 - float(kept.sum()) / (2 * len(flat)))
        return kept.view(gates.shape)

    def block(self, name, x):
        qkv = self.linear(f"{name}.attention.qkv", self.norm(f"{name}.attention_norm", x))
        mixed = attend(*qkv.unflatten(-1, (3, 4, -1)).unbind(2)).flatten(2)
        x = x + self.linear(f"{name}.attention.output", mixed)
        return x + self.mixture(f"{name}.mlp", self.norm(f"{name}.mlp_norm", x))

    def losses(self, rows, layers, depths, eod):
        """rows: [s + 1, b] -> the masked sum of the tokens' losses, and that of each depth"""
        tokens, labels, table = rows[:-1], rows[1:], self.weights["word_embeddings.weight"]
        mask, x, sums = (tokens != eod).float(), table[tokens], []
        for layer in range(layers):
            x = self.block(f"blocks.{layer}", x)
        x = self.norm("final_norm", x)
        for depth in range(depths + 1):
            if depth:
                tokens, labels, mask = (
                    torch.cat([t[1:], 0 * t[:1]]) for t in (tokens, labels, mask)
                )
                name = f"blocks.{layers + depth - 1}"
                ahead = self.norm(f"{name}.embedding_norm", table[tokens])
                x = torch.cat([ahead, self.norm(f"{name}.hidden_norm", x)], -1)
                x = self.block(f"{name}.block", self.linear(f"{name}.join", x))
                x = self.norm(f"{name}.final_norm", x)
            logits = x @ self.weights.get("output_layer.weight", table).T
            each = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
            sums.append((each * mask.flatten()).sum())
        return sums

    def global_balance(self, data_ranks):
        """For each layer, over rounds of a microbatch on each data rank, with the load so far."""
        for microbatches in self.scores.values():
            starts = range(0, len(microbatches), data_ranks)
            rounds, values = [torch.cat(microbatches[n : n + data_ranks]) for n in starts], []
            for number, scores in enumerate(rounds, 1):
                choices, experts = torch.cat(rounds[:number]).topk(2).indices, scores.shape[1]
                load = choices.flatten().bincount(minlength=experts) / choices.numel()
                values.append(experts * (load * scores.mean(0)).sum())
            yield torch.stack(values).mean()
