"""A step's further losses and what its routers counted, for the log and the experts' biases.

All of it is one table, with a row for each block, that is summed over the ranks on the device.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_lite.messages import listed, log
from megatron_lite.model.context import CHOSEN, KEPT, LOGIT_Z_LOSS, OWN, PREDICTION_LOSS, Metric
from megatron_lite.model.gpt import GPTModel, outline
from megatron_lite.model.router import Router

STARVED, FEWEST_CHOICES = 0.1, 10  # of an even share; and the least such share that tells anything
COLLAPSED_STEPS = 20


class Balancer:
    def __init__(self, model: GPTModel) -> None:
        self._architecture = architecture = model.architecture
        self._routing, self._groups = model.options.routing, model.groups
        self._sparse = list(routers_of(outline(architecture, model.recipe)))
        self._biases = [
            (number, router.expert_bias)
            for number, routers in routers_of(model).items()
            for router in routers
            if router.expert_bias is not None and router.weight.requires_grad
        ]
        self._losses = list(self._routing.losses) if self._sparse else []
        experts, self._drops = (
            architecture.num_experts,
            self._routing.moe_expert_capacity_factor > 0,
        )
        self._has_z_loss = model.options.z_loss_coeff > 0
        names = [OWN + label for label in self._losses]
        names += [PREDICTION_LOSS] * bool(architecture.mtp_num_layers)
        names += [LOGIT_Z_LOSS] * self._has_z_loss
        self._columns = {CHOSEN: slice(0, experts), KEPT: slice(experts, 2 * experts)}
        self._columns |= {name: slice(n, n + 1) for n, name in enumerate(names, 2 * experts)}
        self._width = 2 * experts + len(names)
        self._collapsed: Counter[int] = Counter()  # for how many steps in a row

    def step(self, metrics: list[Metric]) -> tuple[list[Metric], Tensor | None]:
        """Returns a recipe's own metrics, and the figures for `read`."""
        if not self._width:
            return metrics, None
        table = self._sum([each for each in metrics if each.name in self._columns])
        others = [each for each in metrics if each.name not in self._columns]
        if not self._sparse:
            return others, table.float().flatten()
        chosen = table[:, self._columns[CHOSEN]]
        kept = table[:, self._columns[KEPT]] if self._drops else chosen
        moves = (kept.mean(1, keepdim=True) - kept).sign().float()
        for number, bias in self._biases:
            bias.add_(moves[number], alpha=self._routing.moe_router_bias_update_rate)
        even = chosen.mean(1).clamp(min=1e-9)
        starved = (chosen < STARVED * even.unsqueeze(1)).sum(1) * (even >= FEWEST_CHOICES)
        loads = torch.stack([chosen.amax(1) / even, 1 - kept.mean(1) / even, starved], 1)
        return others, torch.cat([table[:, 2 * chosen.shape[1] :], loads], 1).float().flatten()

    def read(self, iteration: int, figures: Sequence[float]) -> list[dict[str, float]]:
        """The step's losses, its loads, and what is only charted."""
        architecture, sparse = self._architecture, self._sparse
        if not self._width:
            return [{}, {}, {}]
        width = len(figures) // architecture.num_blocks
        columns = [figures[n::width] for n in range(width)]  # each by block
        by_layer = dict(zip(self._losses, columns, strict=False))
        losses = {name: sum(x[n] for n in sparse) / len(sparse) for name, x in by_layer.items()}
        for depth in range(architecture.mtp_num_layers):
            losses[f"mtp_{depth + 1} loss"] = columns[len(by_layer)][
                architecture.num_layers + depth
            ]
        if self._has_z_loss:
            losses["logit_z_loss"] = columns[len(by_layer) + bool(architecture.mtp_num_layers)][0]
        if not sparse:
            return [losses, {}, {}]
        busiest, dropped, starved = columns[-3:]
        self._watch(iteration, starved)
        by_layer = (by_layer if self._routing.moe_per_layer_logging else {}) | {"load": busiest}
        loads = {"busiest expert's load": max(busiest[n] for n in sparse)}
        if self._drops:
            loads["dropped tokens"] = sum(dropped[n] for n in sparse) / len(sparse)
            by_layer["dropped"] = dropped
        charts = {f"moe/{name}_layer_{n}": x[n] for name, x in by_layer.items() for n in sparse}
        return [losses, loads, charts]

    def _sum(self, metrics: list[Metric]) -> Tensor:
        """Counts are added up, and losses averaged. In fp64, which holds any count exactly."""
        world, cells = self._groups.world, defaultdict(list)
        table = torch.zeros(
            self._architecture.num_blocks, self._width, dtype=torch.float64,
            device=self._groups.device,
        )  # fmt: skip
        for each in metrics:
            cells[each.name, each.layer].append(each.value)
        for (name, number), values in cells.items():
            share = (
                1
                if name in (CHOSEN, KEPT)
                else self._groups.pipeline.size / world.size / len(values)
            )
            total = torch.stack(values).sum(0, dtype=table.dtype)
            table[number, self._columns[name]].add_(total, alpha=share)
        world.all_reduce(table).wait()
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
