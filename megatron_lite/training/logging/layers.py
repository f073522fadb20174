"""Measuring each layer in a step: its activations and gradient, and with --log-layers more.

A rank fills its own part of one table, and the sum over the ranks is the same on every layout. The
table has a row for each figure, and a column for the embedding, each block, and the output layer.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.allocation import allocating
from megatron_lite.config.model import ModelSpec
from megatron_lite.model.context import ACTIVATION_SIZES, LARGEST_LOGITS, Metric
from megatron_lite.optim.optimizer import Optimizer
from megatron_lite.parallel.zero.bucket import GRADIENT, WEIGHT
from megatron_lite.torch_internals import foreach_norm

EMBEDDING = "embedding"
OUTPUT = "output"
_MODULES_OF_OUTPUT = ("before_output", "final_norm", "output_layer")
_USUAL_ROWS = 3  # the two of ACTIVATION_SIZES, and the gradient's square


@dataclass(frozen=True, kw_only=True)
class LayerFigures:
    """One step's figures on the host, each with a value for every name in `names`."""

    names: Sequence[str]
    activation_rms: np.ndarray  # of a layer's output; the output layer has none
    # The RMS of a typical token. Trained models have a few tokens with massive activations, which
    # dominate the plain RMS (Sun et al., https://arxiv.org/abs/2402.17762).
    typical_activation: np.ndarray
    grad_norm: np.ndarray  # before clipping

    # Only the steps that --log-layers reports have these.
    weight_norm: np.ndarray | None = None
    update_norm: np.ndarray | None = None
    largest_logit: np.ndarray | None = None  # minus infinity without attention

    def metrics(self) -> dict[str, float]:
        """The figures that --log-layers reports for this step, by names as "grad norm/layer 3"."""
        if self.weight_norm is None or self.update_norm is None or self.largest_logit is None:
            return {}
        metrics = {}
        for column, name in enumerate(self.names):
            if name != OUTPUT:
                metrics[f"activation rms/{name}"] = self.activation_rms[column]
            weight_norm = self.weight_norm[column]
            if weight_norm:  # or else the layer is frozen
                metrics[f"grad norm/{name}"] = self.grad_norm[column]
                metrics[f"weight norm/{name}"] = weight_norm
                metrics[f"update size/{name}"] = self.update_norm[column] / weight_norm
            if self.largest_logit[column] != -np.inf:
                metrics[f"max attention logit/{name}"] = self.largest_logit[column]
        return {name: float(value) for name, value in metrics.items()}


class LayerGauge:
    """Measures this rank's part of each layer, without waiting for the device."""

    def __init__(self, spec: ModelSpec, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._groups = optimizer.store.groups
        self._names = [EMBEDDING, *(f"layer {number}" for number in range(spec.num_blocks)), OUTPUT]
        self._parts_of_layers = self._index_parts()
        self._old_weights: list[Tensor] | None = None

    @allocating("the copy of the weights that --log-layers makes")
    def keep_weights(self) -> None:
        """Copy the weights before an update, so that the next `measure` gives every figure."""
        self._old_weights = [part.clone() for part in self._trained_weights()]

    def measure(self, metrics: Sequence[Metric], loss_scale: float) -> Tensor:
        """This rank's term of the table, flattened. Every rank calls this after the same steps."""
        gradient_squares = self._by_layer(self._optimizer.gradient_squares / loss_scale**2)
        rows = [*self._activation_sizes(metrics), gradient_squares]
        if self._old_weights is not None:
            rows += self._weight_and_update_squares(self._old_weights)
            rows.append(self._largest_logits(metrics))
            self._old_weights = None
        return torch.cat(rows)

    def read(self, values: np.ndarray) -> LayerFigures:
        """Label what `measure` gave, once it is summed over the ranks and is on the host."""
        table = values.reshape(-1, len(self._names))
        mean_square, mean_root, gradient_squares = table[:_USUAL_ROWS]
        further = {}
        if len(table) > _USUAL_ROWS:
            weight_squares, update_squares, largest_logit = table[_USUAL_ROWS:]
            further["weight_norm"] = np.sqrt(weight_squares)
            further["update_norm"] = np.sqrt(update_squares)
            further["largest_logit"] = largest_logit
        return LayerFigures(
            names=self._names,
            activation_rms=np.sqrt(mean_square),
            typical_activation=np.square(mean_root),
            grad_norm=np.sqrt(gradient_squares),
            **further,
        )

    def _activation_sizes(self, metrics: Sequence[Metric]) -> Tensor:
        """This rank's term of the two means over the batch's tokens, as [2, layers]."""
        groups = self._groups
        by_first_layer = defaultdict(list)
        for metric in metrics:
            if metric.name == ACTIVATION_SIZES:
                by_first_layer[metric.layer].append(metric.value)
        table = torch.zeros(2, len(self._names), device=groups.device)
        for first, values in by_first_layer.items():
            means = torch.stack(values).mean(0)
            table[:, first + 1 : first + 1 + means.shape[1]] = means
        return table / (groups.world.size // groups.pipeline.size)  # the ranks with each block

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
