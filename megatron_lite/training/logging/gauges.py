"""What a step shows besides its loss: the figures of each layer, and the loss of each sample."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_lite.arguments.flags.run import TrainingConfig
from megatron_lite.data.samples import Samples
from megatron_lite.model.context import SAMPLE_LOSSES, Metric
from megatron_lite.model.microbatch import Microbatch
from megatron_lite.parallel.groups import Groups
from megatron_lite.training.logging.layers import LayerFigures, LayerGauge


@dataclass(frozen=True, kw_only=True)
class SampleLosses:
    """The loss of each sample of a step, in the batch's order."""

    first: int  # the position of the first in the run's order of samples
    weights: np.ndarray  # in proportion to a sample's tokens that count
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
        self._is_detailed = False

    def begin_step(self, batch: list[Microbatch], is_detailed: bool) -> list[Microbatch]:
        """Return the microbatches, marked so that their passes report what `measure` needs."""
        self._is_detailed = is_detailed
        return [replace(x, is_measured=True, watches_logits=is_detailed) for x in batch]

    def before_update(self) -> None:
        if self._is_detailed:
            self._layers.keep_weights()

    def measure(self, metrics: Sequence[Metric], batch_size: int, loss_scale: float) -> Tensor:
        """This rank's term of a step's vector. The gradient's norm must have been taken."""
        samples = self._sample_losses(metrics, batch_size)
        return torch.cat([samples, self._layers.measure(metrics, loss_scale)])

    def read(self, values: np.ndarray, first: int, batch_size: int) -> StepDetails:
        """Label the sum over the ranks of what `measure` gave, for the batch from `first`."""
        weighted_losses, weights = values[: 2 * batch_size].reshape(2, batch_size)
        samples = SampleLosses(
            first=first,
            weights=weights,
            weighted_losses=weighted_losses,
            source_names=self._source_names,
            sources=self._blend.source_numbers(first, batch_size) if self._blend else None,
        )
        return StepDetails(self._layers.read(values[2 * batch_size :]), samples)

    def _sample_losses(self, metrics: Sequence[Metric], batch_size: int) -> Tensor:
        """This rank's term of the weighted losses and then of the weights of a global batch."""
        groups = self._groups
        table = torch.zeros(2, batch_size, device=groups.device)
        values = [metric.value for metric in metrics if metric.name == SAMPLE_LOSSES]
        if values and groups.tensor.index == 0:  # every tensor rank has the same losses
            # Consecutive microbatches go to the data ranks in rotation.
            by_rank = table.view(2, -1, groups.data_size, self._config.micro_batch_size)
            by_rank[:, :, groups.data_rank] = torch.stack(values, 1)
        return table.flatten()
