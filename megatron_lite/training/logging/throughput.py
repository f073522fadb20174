"""The speed of training, in tokens per second, FLOP/s and model FLOPs utilisation (MFU)."""

from dataclasses import dataclass
from typing import NamedTuple


class Speed(NamedTuple):
    """The speed of some training steps, in three units."""

    tokens_per_second: float  # of the whole job
    flops: float  # FLOP/s of one rank
    mfu: float  # `flops` as a share of the device's peak


@dataclass(frozen=True, kw_only=True)
class Throughput:
    """Turns a count of samples and the time that they took into a `Speed`."""

    seq_length: int
    flops_per_token: float  # forward and backward
    world_size: int
    peak_flops: float  # FLOP/s of one device

    def speed(self, samples: int, seconds: float) -> Speed:
        tokens_per_second = samples * self.seq_length / seconds
        flops = tokens_per_second * self.flops_per_token / self.world_size
        return Speed(tokens_per_second, flops, flops / self.peak_flops)
