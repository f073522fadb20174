"""Measuring each layer in a step: its activations and gradient, and with --log-layers more.

A rank fills its own part of one table, and the sum over the ranks is the same on every layout. The
table has a row for each figure, and a column for the embedding, each block, and the output layer.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.allocation import allocating
from megatron_lite.config.model import ModelSpec
from megatron_lite.model.context import LARGEST_LOGITS, SQUARES_OF_NORMS, TYPICAL_NORMS, Metric
from megatron_lite.optim.optimizer import Optimizer
from megatron_lite.parallel.zero.bucket import GRADIENT, WEIGHT
from megatron_lite.torch_internals import foreach_norm

EMBEDDING = "embedding"
OUTPUT = "output"
_MODULES_OF_OUTPUT = ("before_output", "final_norm", "output_layer")


class LayerDetails(NamedTuple):
    """The figures that only the steps which --log-layers reports have."""

    activation_rms: list[float]  # of a layer's output; the output layer has none
    weight_norm: list[float]
    update_norm: list[float]
    largest_logit: list[float]  # minus infinity without attention


class LayerFigures(NamedTuple):
    """One step's figures on the host, each with a value for every name in `names`.

    They are lists, since at this size NumPy's calls would cost more than the arithmetic.
    """

    names: Sequence[str]
    # The RMS of a typical token. Trained models have a few tokens with massive activations, which
    # dominate the plain RMS (Sun et al., https://arxiv.org/abs/2402.17762).
    typical_activation: list[float]
    grad_norm: list[float]  # before clipping
    details: LayerDetails | None

    def metrics(self) -> dict[str, float]:
        """The figures that --log-layers reports for this step, by names as "grad norm/layer 3"."""
        details = self.details
        if details is None:
            return {}
        metrics = {}
        for column, name in enumerate(self.names):
            if name != OUTPUT:
                metrics[f"activation rms/{name}"] = details.activation_rms[column]
            weight_norm = details.weight_norm[column]
            if weight_norm:  # or else the layer is frozen
                metrics[f"grad norm/{name}"] = self.grad_norm[column]
                metrics[f"weight norm/{name}"] = weight_norm
                metrics[f"update size/{name}"] = details.update_norm[column] / weight_norm
            if details.largest_logit[column] != -math.inf:
                metrics[f"max attention logit/{name}"] = details.largest_logit[column]
        return metrics


class LayerGauge:
    """Measures this rank's part of each layer, without waiting for the device."""

    def __init__(self, spec: ModelSpec, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._groups = optimizer.store.groups
        self._names = [EMBEDDING, *(f"layer {number}" for number in range(spec.num_blocks)), OUTPUT]
        self._width = spec.hidden_size
        self._ranks_with_each_block = self._groups.world.size // self._groups.pipeline.size
        self._parts_of_layers = self._index_parts()
        self._old_weights: list[Tensor] | None = None

    @allocating("the copy of the weights that --log-layers makes")
    def keep_weights(self) -> None:
        """Copy the weights before an update, so that the next `measure` gives every figure."""
        self._old_weights = [part.clone() for part in self._trained_weights()]

    def measure(self, metrics: Sequence[Metric]) -> list[Tensor]:
        """This rank's term of each row of the table. Every rank calls this after the same steps."""
        rows = [
            self._sum_of(TYPICAL_NORMS, metrics),
            self._by_layer(self._optimizer.gradient_squares),
        ]
        if self._old_weights is not None:
            rows.append(self._sum_of(SQUARES_OF_NORMS, metrics))
            rows += self._weight_and_update_squares(self._old_weights)
            rows.append(self._largest_logits(metrics))
            self._old_weights = None
        return rows

    def read(self, values: list[float], microbatches: int, loss_scale: float) -> LayerFigures:
        """Label the rows that `measure` gave, once they are summed over the ranks and on the host.

        `microbatches` is the number of those on each rank.
        """
        columns = len(self._names)
        table = [values[start : start + columns] for start in range(0, len(values), columns)]
        typical_norms, gradient_squares, *detailed_rows = table
        terms = microbatches * self._ranks_with_each_block
        details = None
        if detailed_rows:
            squares, weight_squares, update_squares, largest_logit = detailed_rows
            details = LayerDetails(
                activation_rms=[math.sqrt(x / terms / self._width) for x in squares],
                weight_norm=[math.sqrt(x) for x in weight_squares],
                update_norm=[math.sqrt(x) for x in update_squares],
                largest_logit=largest_logit,
            )
        return LayerFigures(
            names=self._names,
            typical_activation=[x / terms / self._width**0.5 for x in typical_norms],
            grad_norm=[math.sqrt(x) / loss_scale for x in gradient_squares],
            details=details,
        )

    def _sum_of(self, name: str, metrics: Sequence[Metric]) -> Tensor:
        """A row with the sum over this rank's microbatches of a metric of consecutive layers."""
        by_first_layer = defaultdict(list)
        for metric in metrics:
            if metric.name == name:
                by_first_layer[metric.layer].append(metric.value)
        rows = []
        for first, values in by_first_layer.items():
            before = first + 1  # the embedding is layer -1
            after = len(self._names) - before - len(values[0])
            rows.append(F.pad(_sum(values), (before, after)))
        if not rows:  # a pipeline stage may have no blocks
            return torch.zeros(len(self._names), device=self._groups.device)
        return _sum(rows)

    def _weight_and_update_squares(self, old_weights: list[Tensor]) -> list[Tensor]:
        """The squares of the new weights and of their change. This overwrites `old_weights`."""
        self._optimizer.store.finish_weights()
        weights = self._trained_weights()
        changes = [old.sub_(new) for old, new in zip(old_weights, weights, strict=True)]
        return [self._by_layer(self._squares(parts)) for parts in (weights, changes)]

    def _largest_logits(self, metrics: Sequence[Metric]) -> Tensor:
        """On rank 0 each layer's largest attention logit, and on the others a term of 0."""
        groups = self._groups
        by_layer = defaultdict(list)
        for metric in metrics:
            if metric.name == LARGEST_LOGITS:
                by_layer[metric.layer].append(metric.value)
        row = torch.full((len(self._names),), -torch.inf, device=groups.device)
        for layer, values in by_layer.items():
            row[layer + 1] = torch.cat(values).max()
        groups.world.all_reduce_max(row).wait()
        return row if groups.world.index == 0 else torch.zeros_like(row)

    def _trained_weights(self) -> list[Tensor]:
        """This rank's share of the weights that are trained, in the same parts as the gradients."""
        trained = self._optimizer.store.options_by_name
        return [part for name, part in self._optimizer.parts_for_norm(WEIGHT) if name in trained]

    def _squares(self, parts: list[Tensor]) -> Tensor:
        if not parts:
            return torch.zeros(0, device=self._groups.device)
        return torch.stack(foreach_norm(parts)).square()

    def _by_layer(self, squares: Tensor) -> Tensor:
        """Add up the squares of each layer's parts, in a fixed order: [parts] -> [layers]."""
        return F.pad(squares, (0, 1))[self._parts_of_layers].sum(1)

    def _index_parts(self) -> Tensor:
        """For each layer the numbers of its parts, padded with the number that follows the last."""
        parts = self._optimizer.parts_for_norm(GRADIENT)
        numbers: list[list[int]] = [[] for _ in self._names]
        for number, (name, _) in enumerate(parts):
            numbers[self._column_of(name)].append(number)
        width = max(1, *map(len, numbers))
        padded = [row + [len(parts)] * (width - len(row)) for row in numbers]
        return torch.tensor(padded, device=self._groups.device)

    def _column_of(self, parameter_name: str) -> int:
        module, _, rest = parameter_name.partition(".")
        if module == "blocks":
            return 1 + int(rest.partition(".")[0])
        return self._names.index(OUTPUT if module in _MODULES_OF_OUTPUT else EMBEDDING)


def _sum(tensors: list[Tensor]) -> Tensor:
    """Add up tensors of one shape, in at most two operators."""
    if len(tensors) == 1:
        return tensors[0]
    return torch.stack(tensors).sum(0)
