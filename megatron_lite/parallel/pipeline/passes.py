"""The unit of a pipeline schedule: one pass of one microbatch through one chunk of layers."""

from typing import NamedTuple

FORWARD = "F"
BACKWARD = "B"  # makes the weights' gradients too, unless the schedule has passes for those
WEIGHTS = "W"  # makes only the weights' gradients, in zero-bubble schedules


class Pass(NamedTuple):
    """A forward, backward or weight-gradient pass of one microbatch through one chunk."""

    chunk: int  # among the stage's own
    microbatch: int
    kind: str = FORWARD
