"""Launching a simulated kernel: it runs at once, or is captured and runs at each replay.

A captured kernel keeps the addresses and numbers that it was given, as a real one does.
"""

import contextlib
from dataclasses import dataclass, field

import torch
from torch.utils._python_dispatch import _disable_current_modes

OFFSET_OF_A_DRAW = 4  # by which each random kernel advances its generator


class Draw:
    """The random numbers of one kernel, which follow from its generator's seed and offset."""

    def __init__(self, generator):
        self._generator = generator.graphsafe_get_state()
        if torch.cuda.is_current_stream_capturing():
            _capture.draws.append(self)
        else:
            self.read_generator()

    def read_generator(self):
        self._offset = self._generator.get_offset()
        self.seed = hash((self._generator.initial_seed(), self._offset)) % 2**62
        self.advance_generator()

    def advance_generator(self):
        """Also after torch's own code has run, which advances it by an amount of its own."""
        if not torch.cuda.is_current_stream_capturing():
            self._generator.set_offset(self._offset + OFFSET_OF_A_DRAW)


@dataclass
class _Capture:
    kernels: list = field(default_factory=list)
    draws: list = field(default_factory=list)


_capture = _Capture()


def launch(kernel):
    if torch.cuda.is_current_stream_capturing():
        _capture.kernels.append(kernel)
    else:
        with on_the_cpu():
            kernel()


@contextlib.contextmanager
def on_the_cpu():
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
        yield


def replay_with_values():
    begin, replay = torch.cuda.CUDAGraph.capture_begin, torch.cuda.CUDAGraph.replay

    def begin_and_record(graph, *arguments, **options):
        global _capture
        graph.simulated = _capture = _Capture()
        begin(graph, *arguments, **options)

    def replay_and_compute(graph):
        for draw in graph.simulated.draws:
            draw.read_generator()
        replay(graph)
        for draw in graph.simulated.draws:
            draw.advance_generator()
        with on_the_cpu():
            for kernel in graph.simulated.kernels:
                kernel()

    torch.cuda.CUDAGraph.capture_begin = begin_and_record
    torch.cuda.CUDAGraph.replay = replay_and_compute
