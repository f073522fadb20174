"""The auxiliary losses of a step and its routers' counts, for the log and the balancing biases.

All of it is one table, which is summed over the ranks on the device. It has a row for each block:
the tokens that chose each expert, those that each expert kept, and then each kind of loss.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_lite.messages import listed, log
from megatron_lite.model.context import TOKENS_CHOSEN, TOKENS_KEPT, Metric
from megatron_lite.model.gpt import GPTModel, meta_model
from megatron_lite.model.mtp import MTP_LOSS
from megatron_lite.model.objective import CRITERION_LOSS, LOGIT_Z_LOSS
from megatron_lite.model.router import LOSS_PREFIX, Router

STARVED = 0.1  # an expert is starved below this part of an even share of the tokens
FEWEST_CHOICES = 10  # an even share below this tells nothing
COLLAPSED_STEPS = 20
COUNTS = (TOKENS_CHOSEN, TOKENS_KEPT)


class LoggedLoss(NamedTuple):
    """Where a loss in the log comes from: it is the mean of one metric over some blocks."""

    metric: str
    blocks: list[int]


class StepBalance(NamedTuple):
    """A step's metrics once the biases have moved, still on the device."""

    figures: Tensor | None  # the auxiliary losses and the experts' loads, for `Balancer.read`
    recipe_metrics: list[Metric]  # those that are not the model's own, as they came


class BalanceFigures(NamedTuple):
    """A step's auxiliary losses and its experts' loads, on the host, by their labels in the log."""

    losses: dict[str, float]
    loads: dict[str, float]
    by_layer: dict[str, float]  # these are charted, and not printed


class Balancer:
    """Sums the model's own metrics over the ranks, and keeps the experts' loads even."""

    def __init__(self, model: GPTModel, logs_each_layer: bool = False) -> None:
        spec = model.spec
        self._groups = model.groups
        self._routing = model.options.routing
        self._logs_each_layer = logs_each_layer
        self._num_blocks = spec.num_blocks
        self._experts = spec.moe.experts if spec.moe else 0
        self._top_k = spec.moe.router.top_k if spec.moe else 0
        self._drops = self._routing.capacity_factor is not None
        self._moe_blocks = list(_routers_by_block(meta_model(spec, model.recipe)))  # of every stage
        self._collapsed: Counter[int] = Counter()  # by block: for how many steps in a row

        self._biases = []
        for number, routers in _routers_by_block(model).items():
            for router in routers:
                if router.expert_bias is not None and router.weight.requires_grad:
                    self._biases.append((number, router.expert_bias))

        self._losses: dict[str, LoggedLoss] = {}  # by the label in the log
        if self._moe_blocks:
            for label, _ in self._routing.losses:
                self._losses[label] = LoggedLoss(LOSS_PREFIX + label, self._moe_blocks)
        for depth, blocks in enumerate(spec.mtp_depths, 1):
            self._losses[f"mtp_{depth} loss"] = LoggedLoss(MTP_LOSS, [blocks[-1]])
        if model.recipe.objective:
            self._losses["objective loss"] = LoggedLoss(CRITERION_LOSS, [0])
        elif model.teacher:
            self._losses["distillation loss"] = LoggedLoss(CRITERION_LOSS, [0])
        if model.options.z_loss_weight > 0:
            self._losses["logit_z_loss"] = LoggedLoss(LOGIT_Z_LOSS, [0])

        # The table's columns, by the name of their metric.
        self._loss_metrics = list(dict.fromkeys(loss.metric for loss in self._losses.values()))
        first_loss = 2 * self._experts
        self._columns = {
            TOKENS_CHOSEN: slice(0, self._experts),
            TOKENS_KEPT: slice(self._experts, first_loss),
        }
        for column, name in enumerate(self._loss_metrics, first_loss):
            self._columns[name] = slice(column, column + 1)
        self._width = first_loss + len(self._loss_metrics)

    def update_biases(self, metrics: list[Metric]) -> StepBalance:
        """Sum a step's metrics over the ranks, and move the experts' biases toward an even load."""
        recipe_metrics = [metric for metric in metrics if metric.name not in self._columns]
        if not self._width:
            return StepBalance(None, recipe_metrics)
        table = self._sum([metric for metric in metrics if metric.name in self._columns])
        losses = table[:, 2 * self._experts :]
        if not self._moe_blocks:
            return StepBalance(losses.float().flatten(), recipe_metrics)
        chosen = table[:, self._columns[TOKENS_CHOSEN]]
        kept = table[:, self._columns[TOKENS_KEPT]] if self._drops else chosen
        self._move_biases(kept)
        figures = torch.cat([losses, _loads(chosen, kept)], 1)
        return StepBalance(figures.float().flatten(), recipe_metrics)

    def read(self, iteration: int, figures: Sequence[float]) -> BalanceFigures:
        """Label a step's figures once they reach the host, and warn of a collapsed router."""
        width = len(figures) // self._num_blocks
        columns = [figures[n::width] for n in range(width)]  # each has a value for each block
        losses = {}
        layer_figures = {}
        for label, (metric, blocks) in self._losses.items():
            column = columns[self._loss_metrics.index(metric)]
            losses[label] = sum(column[n] for n in blocks) / len(blocks)
            if self._logs_each_layer and metric.startswith(LOSS_PREFIX):
                layer_figures[label] = column
        if not self._moe_blocks:
            return BalanceFigures(losses, {}, {})

        busiest, dropped, starved = columns[-3:]
        self._watch_for_collapse(iteration, starved)
        blocks = self._moe_blocks
        loads = {"busiest expert's load": max(busiest[n] for n in blocks)}
        layer_figures["load"] = busiest
        if self._drops:
            loads["dropped tokens"] = sum(dropped[n] for n in blocks) / len(blocks)
            layer_figures["dropped"] = dropped
        by_layer = {}
        for name, column in layer_figures.items():
            for n in blocks:
                by_layer[f"moe/{name}_layer_{n}"] = column[n]
        return BalanceFigures(losses, loads, by_layer)

    def _sum(self, metrics: list[Metric]) -> Tensor:
        """All-reduce the metrics as one table, with the counts added up and the losses averaged.

        It is in fp64, which holds any count exactly.
        """
        groups = self._groups
        cells = defaultdict(list)
        for metric in metrics:
            cells[metric.name, metric.layer].append(metric.value)
        table = torch.zeros(
            self._num_blocks, self._width, dtype=torch.float64, device=groups.device
        )
        ranks_of_block = groups.world.size / groups.pipeline.size
        for (name, block), values in cells.items():
            share = 1 if name in COUNTS else 1 / ranks_of_block / len(values)
            total = torch.stack(values).sum(0, dtype=table.dtype)
            table[block, self._columns[name]].add_(total, alpha=share)
        groups.world.all_reduce(table).wait()
        return table

    def _move_biases(self, tokens: Tensor) -> None:
        """Raise the bias of each expert that got fewer tokens than the mean, and lower the others.

        Wang et al., "Auxiliary-Loss-Free Load Balancing" (2024), https://arxiv.org/abs/2408.15664
        """
        directions = (tokens.mean(1, keepdim=True) - tokens).sign().float()
        for block, bias in self._biases:
            bias.add_(directions[block], alpha=self._routing.bias_update_rate)

    def _watch_for_collapse(self, iteration: int, starved: Sequence[float]) -> None:
        """Warn of a layer in which half of the experts that could starve have long done so."""
        spare_experts = max(self._experts - self._top_k, 1)
        for block in self._moe_blocks:
            if 2 * starved[block] >= spare_experts:
                self._collapsed[block] += 1
            else:
                self._collapsed[block] = 0
        blocks = [str(n) for n, steps in self._collapsed.items() if steps == COLLAPSED_STEPS]
        if blocks:
            log.warning(
                "at iteration %d routing has collapsed in layer %s: for %d steps, half of the "
                "spare experts got next to no tokens; raise --moe-aux-loss-coeff or "
                "--moe-router-bias-update-rate, or lower --lr",
                iteration,
                listed(blocks),
                COLLAPSED_STEPS,
            )


def _loads(chosen: Tensor, kept: Tensor) -> Tensor:
    """For each block: the busiest expert's load, the dropped share, and the starved experts."""
    even_share = chosen.mean(1).clamp(min=1e-9)
    busiest = chosen.amax(1) / even_share
    dropped = 1 - kept.mean(1) / even_share
    starved = (chosen < STARVED * even_share.unsqueeze(1)).sum(1) * (even_share >= FEWEST_CHOICES)
    return torch.stack([busiest, dropped, starved], 1)


def _routers_by_block(model: GPTModel) -> dict[int, list[Router]]:
    """The routers of each block that has any."""
    found = {}
    for number, block in model.blocks.items():
        routers = [module for module in block.modules() if isinstance(module, Router)]
        if routers:
            found[int(number)] = routers
    return found
