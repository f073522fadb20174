"""One CUDA graph: a function of tensors, captured once and replayed on new values."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_lite import torch_internals

MemoryPool = Any  # what `torch.cuda.graph_pool_handle` returns, whose type torch keeps private


class Graph:
    """A function of tensors, captured as a CUDA graph.

    It reads copies of its inputs, at addresses that never change. Graphs that share a memory pool
    use the same memory for their temporaries and results. So they run one at a time, and a replay
    returns a copy of its result.
    """

    def __init__(
        self,
        function: Callable[[list[Tensor]], Tensor],
        inputs: Sequence[Tensor],
        pool: MemoryPool,
        stream: torch.cuda.Stream,
        generators: Sequence[torch.Generator] = (),
    ) -> None:
        self._inputs = [x.clone() for x in inputs]
        self._graph = torch_internals.new_graph(generators)
        with _capturing(self._graph, pool, stream):
            self._result = function(self._inputs)

    def replay(self, inputs: Sequence[Tensor]) -> Tensor:
        """Run the captured kernels on new inputs, and return a copy of the result."""
        torch_internals.foreach_copy_(self._inputs, list(inputs))
        self._graph.replay()
        return self._result.clone()

    def destroy(self) -> None:
        """Free the graph now, since NCCL cannot close a group whose collectives a graph holds."""
        self._graph.reset()


class _GeneratorUse(NamedTuple):
    """Which seed a block's generator gets: that of a microbatch, plus an offset."""

    microbatch: int
    offset: int


class BlockGenerators:
    """Random number generators for the blocks of one graph, which may draw dropout masks.

    Without a graph, torch's generator is seeded before each block. That is forbidden during
    capture. So each block switches to a generator of its own, which is seeded before each replay.
    """

    def __init__(self, count: int, device: torch.device) -> None:
        self.generators = [torch.Generator(device) for _ in range(count)]
        self._uses: list[_GeneratorUse] = []

    def switch(self, microbatch: int, offset: int) -> None:
        """Make the next unused generator torch's default, as a block begins during capture.

        In each replay, its seed will be that of this microbatch, plus `offset`.
        """
        _default_generator().graphsafe_set_state(self.generators[len(self._uses)])
        self._uses.append(_GeneratorUse(microbatch, offset))

    def seed(self, seeds: Sequence[int]) -> None:
        """Seed the blocks' generators before a replay, given the seed of each microbatch."""
        for generator, (microbatch, offset) in zip(self.generators, self._uses, strict=False):
            generator.manual_seed(seeds[microbatch] + offset)


@contextlib.contextmanager
def _capturing(
    graph: torch.cuda.CUDAGraph, pool: MemoryPool, stream: torch.cuda.Stream
) -> Iterator[None]:
    """Capture into `graph` the kernels that are launched within this context.

    Unlike `torch.cuda.graph`, this leaves the process fit to go on after a failure.
    """
    with (
        _spare_generator(),
        # The compiler runs kernels of its own, which capture would record and not run.
        torch.compiler.set_stance("fail_on_recompile"),
        torch.cuda.stream(stream),
    ):
        # Other threads go on pinning batches and polling NCCL's events.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            yield
            graph.capture_end()
        except BaseException:
            torch_internals.abandon_capture(graph, pool)
            raise


@contextlib.contextmanager
def _spare_generator() -> Iterator[None]:
    """Swap torch's default CUDA generator for a copy, since a failed capture would ruin it."""
    default = _default_generator()
    original_state = default.graphsafe_get_state()
    default.graphsafe_set_state(default.clone_state())
    try:
        yield
    finally:
        default.graphsafe_set_state(original_state)


def _default_generator() -> torch.Generator:
    return torch.cuda.default_generators[torch.cuda.current_device()]
