"""The forward and backward passes of one or more microbatches, as one graph."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron_lite.graphs.capture import BlockGenerators, Graph
from megatron_lite.kernels.attention import Mask
from megatron_lite.model.context import Metric
from megatron_lite.model.gpt import GPTModel
from megatron_lite.model.microbatch import Microbatch
from megatron_lite.parallel.pipeline.executor import forward_backward
from megatron_lite.parallel.zero.store import ParameterStore


@dataclass(frozen=True)
class Segment:
    """Consecutive microbatches of a step, which one graph runs.

    A step's first segment writes the gradients, and later ones add to them. Its last segment also
    reduces them. So a step needs at most three graphs, however many microbatches it has.
    """

    microbatches: Sequence[Microbatch]
    is_first: bool
    is_last: bool

    @property
    def signature(self) -> tuple[Any, ...]:
        """Segments that agree in this can share a graph."""
        mask = self.microbatches[0].mask
        mask_size = mask and (len(mask.bounds), len(mask.longest))
        return len(self.microbatches), self.is_first, self.is_last, mask_size


def segments_of(batch: Sequence[Microbatch], size: int) -> list[Segment]:
    starts = range(0, len(batch), size)
    return [Segment(batch[n : n + size], n == starts[0], n == starts[-1]) for n in starts]


class PassesGraph:
    """The graph of all segments with the signature of `example`.

    Nothing is in flight when it begins or ends. So a replay, which runs none of the store's Python
    code, leaves the store as that code would.
    """

    def __init__(
        self,
        model: GPTModel,
        store: ParameterStore,
        example: Segment,
        pool: Any,
        stream: torch.cuda.Stream,
    ) -> None:
        self._metrics: list[Metric] = []  # with no values but their shapes
        count = model.seedings_per_microbatch * len(example.microbatches)
        self._blocks = BlockGenerators(count, model.groups.device)

        def run(inputs: list[Tensor]) -> Tensor:
            if example.is_first:
                store.gather_weights()  # within the graph, where the forward pass overlaps them
            loss, metrics = forward_backward(
                model,
                store,
                _microbatches_of(inputs, example),
                is_first=example.is_first,
                is_last=example.is_last,
            )
            store.settle()
            for metric in metrics:
                shape_only = torch.empty(metric.value.shape, device="meta")
                self._metrics.append(metric._replace(value=shape_only))
            return torch.cat([loss.view(1), *(each.value.flatten() for each in metrics)])

        seed_generator = model.seed_generator
        model.seed_generator = self._blocks.switch
        try:
            self.graph = Graph(run, _tensors_of(example), pool, stream, self._blocks.generators)
        finally:
            model.seed_generator = seed_generator

    def replay(self, segment: Segment) -> tuple[Tensor, list[Metric]]:
        """This rank's term of the segment's loss, and its metrics."""
        self._blocks.seed([microbatch.seed for microbatch in segment.microbatches])
        result = self.graph.replay(_tensors_of(segment))
        loss, *values = result.split([1, *(each.value.numel() for each in self._metrics)])
        metrics = [
            metric._replace(value=value.view(metric.value.shape))
            for metric, value in zip(self._metrics, values, strict=True)
        ]
        return loss[0], metrics


def _tensors_of(segment: Segment) -> list[Tensor]:
    """All that differs between two segments of one signature, but for their seeds."""
    tensors: list[Tensor] = []
    for microbatch in segment.microbatches:
        tensors += _own_tensors(microbatch).values()
        if microbatch.mask:
            tensors += [microbatch.mask.starts, microbatch.mask.bounds]
    return tensors


def _microbatches_of(tensors: list[Tensor], example: Segment) -> list[Microbatch]:
    """The inverse of `_tensors_of`. In the place of its seed, a microbatch has its number."""
    remaining: Iterator[Tensor] = iter(tensors)
    microbatches = []
    for number, like in enumerate(example.microbatches):
        fields: dict[str, Any] = {name: next(remaining) for name in _own_tensors(like)}
        if like.mask:
            fields["mask"] = Mask.on_device(
                next(remaining), next(remaining), len(like.mask.longest)
            )
        microbatches.append(Microbatch(**fields, seed=number))
    return microbatches


def _own_tensors(microbatch: Microbatch) -> dict[str, Tensor]:
    return {name: x for name, x in vars(microbatch).items() if isinstance(x, Tensor)}
