"""Megatron's learning-rate schedules. They count samples, and so outlive a new batch size."""

import math
from dataclasses import dataclass, replace

# The share of the way from the floor to the peak, at a share `x` of the decay.
SHAPES = {
    "constant": lambda x: 1,
    "linear": lambda x: 1 - x,
    "cosine": lambda x: (math.cos(math.pi * x) + 1) / 2,
    "exponential": lambda x: 2 * 0.5**x - 1,
    "minus_sqrt": lambda x: 1 - math.sqrt(x),
}


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """Each field is named after the flag that would set it. Those that play no part are 0."""

    lr: float
    min_lr: float
    lr_decay_style: str
    lr_decay_samples: int
    lr_warmup_samples: float
    lr_warmup_init: float
    lr_wsd_decay_style: str
    lr_wsd_decay_samples: int
    decoupled_lr: float
    decoupled_min_lr: float
    weight_decay: float
    end_weight_decay: float
    weight_decay_incr_style: str
    train_samples: int  # over which the weight decay moves

    def rate(self, samples: int) -> float:
        """The learning rate after the schedule has seen `samples`."""
        warmup, end, style = self.lr_warmup_samples, self.lr_decay_samples, self.lr_decay_style
        if warmup and samples <= warmup:
            return self.lr_warmup_init + (self.lr - self.lr_warmup_init) * samples / warmup
        if style == "constant":
            return self.lr
        if samples > end or not end:
            return self.min_lr
        if style == "inverse-square-root":
            return max(self.min_lr, self.lr * math.sqrt(max(warmup, 1) / max(samples, 1)))
        start = warmup
        if style == "WSD":
            start, style = end - self.lr_wsd_decay_samples, self.lr_wsd_decay_style
        done = max(0, samples - start) / (end - start or 1)
        return self.min_lr + (self.lr - self.min_lr) * SHAPES[style](done)

    def embedding_rate(self, samples: int) -> float:
        return replace(self, lr=self.decoupled_lr, min_lr=self.decoupled_min_lr).rate(samples)

    def decay(self, samples: int) -> float:
        if samples >= self.train_samples:
            return self.end_weight_decay
        left = SHAPES[self.weight_decay_incr_style](samples / self.train_samples)
        return self.end_weight_decay + (self.weight_decay - self.end_weight_decay) * left
