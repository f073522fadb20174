"""A step's further losses and what its routers counted, for the log and the experts' biases.

All of it is one table, which is summed over the ranks on the device. It has a row for each block:
the tokens that chose each expert, those that each expert kept, and then each kind of loss.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_lite.messages import listed, log
from megatron_lite.model.context import CHOSEN, KEPT, LOGIT_Z_LOSS, OWN, PREDICTION_LOSS, Metric
from megatron_lite.model.gpt import GPTModel, meta_model
from megatron_lite.model.router import Router

STARVED = 0.1  # of an even share of the tokens
FEWEST_CHOICES = 10  # an even share below this tells nothing
COLLAPSED_STEPS = 20


class Balancer:
    def __init__(self, model: GPTModel) -> None:
        self._architecture = architecture = model.architecture
        self._routing, self._groups = model.options.routing, model.groups
        self._sparse = list(routers_of(meta_model(architecture, model.recipe)))
        self._biases = [
            (number, router.expert_bias)
            for number, routers in routers_of(model).items()
            for router in routers
            if router.expert_bias is not None and router.weight.requires_grad
        ]
        self._drops = self._routing.moe_expert_capacity_factor > 0
        # By its label in the log: each loss's metric, and the blocks that it is the mean of.
        self._losses = {x: (OWN + x, self._sparse) for x in self._routing.losses if self._sparse}
        for depth, block in enumerate(range(architecture.num_layers, architecture.num_blocks), 1):
            self._losses[f"mtp_{depth} loss"] = PREDICTION_LOSS, [block]
        if model.options.z_loss_coeff > 0:
            self._losses["logit_z_loss"] = LOGIT_Z_LOSS, [0]
        self._names = list(dict.fromkeys(name for name, _ in self._losses.values()))
        experts = architecture.num_experts
        self._columns = {CHOSEN: slice(0, experts), KEPT: slice(experts, 2 * experts)}
        self._columns |= {name: slice(n, n + 1) for n, name in enumerate(self._names, 2 * experts)}
        self._width = 2 * experts + len(self._names)
        self._collapsed: Counter[int] = Counter()  # for how many steps in a row

    def step(self, metrics: list[Metric]) -> tuple[list[Metric], Tensor | None]:
        """Moves the experts' biases. Returns a recipe's own metrics, and the figures for `read`."""
        if not self._width:
            return metrics, None
        table = self._sum([each for each in metrics if each.name in self._columns])
        others = [each for each in metrics if each.name not in self._columns]
        losses = table[:, 2 * self._architecture.num_experts :]
        if not self._sparse:
            return others, losses.float().flatten()
        chosen = table[:, self._columns[CHOSEN]]
        kept = table[:, self._columns[KEPT]] if self._drops else chosen
        moves = (kept.mean(1, keepdim=True) - kept).sign().float()
        for number, bias in self._biases:
            bias.add_(moves[number], alpha=self._routing.moe_router_bias_update_rate)
        even = chosen.mean(1).clamp(min=1e-9)
        starved = (chosen < STARVED * even.unsqueeze(1)).sum(1) * (even >= FEWEST_CHOICES)
        loads = torch.stack([chosen.amax(1) / even, 1 - kept.mean(1) / even, starved], 1)
        return others, torch.cat([losses, loads], 1).float().flatten()

    def read(self, iteration: int, figures: Sequence[float]) -> list[dict[str, float]]:
        """The step's losses, its loads, and what is only charted."""
        width, sparse = len(figures) // self._architecture.num_blocks, self._sparse
        columns = [figures[n::width] for n in range(width)]  # each by block
        losses, by_layer = {}, {}
        for label, (name, blocks) in self._losses.items():
            column = columns[self._names.index(name)]
            losses[label] = sum(column[n] for n in blocks) / len(blocks)
            if label in self._routing.losses and self._routing.moe_per_layer_logging:
                by_layer[label] = column
        if not sparse:
            return [losses, {}, {}]
        by_layer["load"], dropped, starved = columns[-3:]
        self._watch(iteration, starved)
        loads = {"busiest expert's load": max(by_layer["load"][n] for n in sparse)}
        if self._drops:
            loads["dropped tokens"] = sum(dropped[n] for n in sparse) / len(sparse)
            by_layer["dropped"] = dropped
        charts = {f"moe/{name}_layer_{n}": x[n] for name, x in by_layer.items() for n in sparse}
        return [losses, loads, charts]

    def _sum(self, metrics: list[Metric]) -> Tensor:
        """Counts are added up, and losses averaged. In fp64, which holds any count exactly."""
        groups, cells = self._groups, defaultdict(list)
        shape = self._architecture.num_blocks, self._width
        table = torch.zeros(shape, dtype=torch.float64, device=groups.device)
        for each in metrics:
            cells[each.name, each.layer].append(each.value)
        ranks = groups.world.size / groups.pipeline.size  # that hold a block
        for (name, number), values in cells.items():
            share = 1 if name in (CHOSEN, KEPT) else 1 / ranks / len(values)
            total = torch.stack(values).sum(0, dtype=table.dtype)
            table[number, self._columns[name]].add_(total, alpha=share)
        groups.world.all_reduce(table).wait()
        return table

    def _watch(self, iteration: int, starved: Sequence[float]) -> None:
        """A layer has collapsed when half of the experts that could starve do."""
        spare = self._architecture.num_experts - self._architecture.moe_router_topk
        for n in self._sparse:
            self._collapsed[n] = self._collapsed[n] + 1 if 2 * starved[n] >= max(spare, 1) else 0
        if layers := [str(n) for n, steps in self._collapsed.items() if steps == COLLAPSED_STEPS]:
            log.warning(
                "at iteration %d routing has collapsed in layer %s: for %d steps, half of the "
                "spare experts got next to no tokens; raise --moe-aux-loss-coeff or "
                "--moe-router-bias-update-rate, or lower --lr",
                iteration, listed(layers), COLLAPSED_STEPS,
            )  # fmt: skip


def routers_of(model: GPTModel) -> dict[int, list[Router]]:
    """By block, for those that have any."""
    found = {
        int(number): [module for module in block.modules() if isinstance(module, Router)]
        for number, block in model.blocks.items()
    }
    return {number: routers for number, routers in found.items() if routers}
