"""The forward and backward passes of one or more microbatches, as one CUDA graph."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_lite.kernels.document_mask import Mask
from megatron_lite.model.context import Metric
from megatron_lite.model.gpt import GPTModel
from megatron_lite.model.microbatch import Microbatch
from megatron_lite.parallel.zero.store import ParameterStore
from megatron_lite.step.executor import forward_backward
from megatron_lite.step.graphs.capture import BlockGenerators, Graph, MemoryPool


class Signature(NamedTuple):
    """What two segments of microbatches must have in common to share a CUDA graph."""

    microbatch_count: int
    is_first: bool
    is_last: bool
    mask_size: tuple[int, int] | None  # the lengths of a document mask's `bounds` and `longest`
    is_detailed: bool
    is_padded: bool  # within a batch ramp, some batches of an elastic job may be and others not


@dataclass(frozen=True)
class Segment:
    """Consecutive microbatches of a step, which one CUDA graph runs.

    A step's first segment writes the gradients, and later ones add to them. Its last segment also
    reduces them. So a step needs at most three graphs, however many microbatches it has.
    """

    microbatches: Sequence[Microbatch]
    is_first: bool
    is_last: bool

    @property
    def signature(self) -> Signature:
        mask = self.microbatches[0].mask
        mask_size = None
        if mask is not None:
            mask_size = (len(mask.bounds), len(mask.longest))
        count = len(self.microbatches)
        is_detailed = self.microbatches[0].is_detailed
        is_padded = self.microbatches[0].share is not None
        return Signature(count, self.is_first, self.is_last, mask_size, is_detailed, is_padded)


def segments_of(batch: Sequence[Microbatch], size: int) -> list[Segment]:
    """Split a step's microbatches into segments of `size`."""
    segments = []
    for start in range(0, len(batch), size):
        end = start + size
        segments.append(Segment(batch[start:end], is_first=start == 0, is_last=end >= len(batch)))
    return segments


class PassesGraph:
    """A CUDA graph of the forward and backward passes, for all segments with one signature.

    No collective is in flight when it begins or ends. So a replay, which runs none of the parameter
    store's Python code, leaves the store as that code would.
    """

    def __init__(
        self,
        model: GPTModel,
        store: ParameterStore,
        example: Segment,
        pool: MemoryPool,
        stream: torch.cuda.Stream,
    ) -> None:
        self._metrics: list[Metric] = []  # on the meta device, since only their shapes are kept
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
            # A graph returns one tensor, which `replay` splits again.
            return torch.cat([loss.view(1), *(metric.value.flatten() for metric in metrics)])

        # Seeding is forbidden during capture, so the blocks switch generators instead.
        seed_generator = model.seed_generator
        model.seed_generator = self._blocks.switch
        try:
            self.graph = Graph(run, _tensors_of(example), pool, stream, self._blocks.generators)
        finally:
            model.seed_generator = seed_generator

    def replay(self, segment: Segment) -> tuple[Tensor, list[Metric]]:
        """Run a segment's passes, and return this rank's term of its loss, and its metrics."""
        self._blocks.seed([microbatch.seed for microbatch in segment.microbatches])
        result = self.graph.replay(_tensors_of(segment))
        metric_sizes = [metric.value.numel() for metric in self._metrics]
        loss, *values = result.split([1, *metric_sizes])
        metrics = [
            metric._replace(value=value.view(metric.value.shape))
            for metric, value in zip(self._metrics, values, strict=True)
        ]
        return loss[0], metrics


def _tensors_of(segment: Segment) -> list[Tensor]:
    """Flatten a segment's microbatches into the list of tensors that is its graph's input."""
    tensors: list[Tensor] = []
    for microbatch in segment.microbatches:
        tensors += _tensor_fields(microbatch).values()
        if microbatch.mask is not None:
            tensors += [microbatch.mask.starts, microbatch.mask.bounds]
    return tensors


def _microbatches_of(tensors: list[Tensor], example: Segment) -> list[Microbatch]:
    """Rebuild microbatches like those of `example` from the list that `_tensors_of` gives.

    In the place of its seed, each has its number, by which `BlockGenerators` finds the seed.
    """
    remaining: Iterator[Tensor] = iter(tensors)
    microbatches = []
    for number, template in enumerate(example.microbatches):
        fields: dict[str, Any] = {name: next(remaining) for name in _tensor_fields(template)}
        if template.mask is not None:
            starts = next(remaining)
            bounds = next(remaining)
            fields["mask"] = Mask.on_device(starts, bounds, len(template.mask.longest))
        microbatches.append(replace(template, **fields, seed=number))
    return microbatches


def _tensor_fields(microbatch: Microbatch) -> dict[str, Tensor]:
    """The fields of a microbatch that are tensors, by name."""
    return {name: x for name, x in vars(microbatch).items() if isinstance(x, Tensor)}
