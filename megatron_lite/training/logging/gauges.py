"""What a step shows besides its loss: the figures of each layer, and the loss of each sample."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.arguments.flags.run import TrainingConfig
from megatron_lite.data.samples import Samples
from megatron_lite.model.context import SAMPLE_LOSSES, Metric
from megatron_lite.model.microbatch import Microbatch
from megatron_lite.parallel.groups import Groups
from megatron_lite.training.logging.layers import LayerFigures, LayerGauge


class SampleLosses(NamedTuple):
    """The loss of each sample of a step, in the batch's order."""

    first: int  # the position of the first in the run's order of samples
    weights: np.ndarray  # the number of a sample's tokens that count
    weighted_losses: np.ndarray  # its mean loss times its weight
    # In a blend: the names of its sources, and each sample's number among them.
    source_names: Sequence[str]
    sources: np.ndarray | None


class StepDetails(NamedTuple):
    """A step's figures for each layer and each sample, on the host."""

    layers: LayerFigures
    samples: SampleLosses


class Gauges:
    """Measures the layers and the samples of each step, in one vector that stays on the device.

    A step is "detailed" if --log-layers reports it.
    """

    def __init__(
        self, config: TrainingConfig, groups: Groups, layers: LayerGauge, samples: object
    ) -> None:
        """`samples` is the training split, which has sources only if it is a blend."""
        self._config = config
        self._groups = groups
        self._layers = layers
        self._blend = None
        self._source_names = []
        if isinstance(samples, Samples) and samples.blend is not None:
            self._blend = samples
            self._source_names = [share.name for share in samples.plan.sources]
        # A source that a blend lists twice counts as one, under the first of its numbers.
        first_of_name: dict[str, int] = {}
        for number, name in enumerate(self._source_names):
            first_of_name.setdefault(name, number)
        self._first_numbers = np.array([first_of_name[name] for name in self._source_names])
        self._is_detailed = False

    def begin_step(self, batch: list[Microbatch], is_detailed: bool) -> list[Microbatch]:
        """Return the microbatches, marked so that their passes report what `measure` needs."""
        self._is_detailed = is_detailed
        return [replace(x, is_measured=True, is_detailed=is_detailed) for x in batch]

    def batch_size_at(self, consumed: int) -> int:
        """The samples of the step that follows `consumed` ones, without any padding."""
        return self._config.batch_size_at(consumed)

    def before_update(self) -> None:
        if self._is_detailed:
            self._layers.keep_weights()

    def measure(self, metrics: Sequence[Metric], batch_size: int) -> list[Tensor]:
        """This rank's term of a step's vector, in parts. Call it after the gradient's norm."""
        padded_size = self._config.padded(batch_size)
        return [*self._sample_losses(metrics, padded_size), *self._layers.measure(metrics)]

    def read(
        self, values: np.ndarray, first: int, batch_size: int, loss_scale: float
    ) -> StepDetails:
        """Label the sum over the ranks of what `measure` gave, for the batch from `first`."""
        shape = (self._groups.data_size, -1, 2, self._config.micro_batch_size)
        padded_size = self._config.padded(batch_size)
        by_rank = values[: 2 * padded_size].reshape(shape)
        # Consecutive microbatches go to the data ranks in rotation.
        in_order = by_rank.transpose(2, 1, 0, 3).reshape(2, padded_size)
        weighted_losses, weights = in_order[:, :batch_size]
        sources = None
        if self._blend:
            sources = self._first_numbers[self._blend.source_numbers(first, batch_size)]
        samples = SampleLosses(
            first=first,
            weights=weights,
            weighted_losses=weighted_losses,
            source_names=self._source_names,
            sources=sources,
        )
        microbatches = by_rank.shape[1]
        layers = self._layers.read(values[2 * padded_size :].tolist(), microbatches, loss_scale)
        return StepDetails(layers, samples)

    def _sample_losses(self, metrics: Sequence[Metric], batch_size: int) -> list[Tensor]:
        """The parts of this rank's term of [data ranks, microbatches, 2, b], flattened."""
        groups = self._groups
        values = [metric.value for metric in metrics if metric.name == SAMPLE_LOSSES]
        if not values or groups.tensor.index > 0:  # every tensor rank has the same losses
            return [torch.zeros(2 * batch_size, device=groups.device)]
        if groups.data_size == 1:
            return values
        own = torch.cat(values)
        before = groups.data_rank * len(own)
        return [F.pad(own, (before, 2 * batch_size - before - len(own)))]
