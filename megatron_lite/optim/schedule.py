"""Megatron's schedules for the learning rate and the weight decay.

They count samples and not steps, so they hold when the batch size changes.

Cosine decay: Loshchilov and Hutter, "SGDR: Stochastic Gradient Descent with Warm Restarts",
https://arxiv.org/abs/1608.03983
Warmup-stable-decay (WSD): Hu et al., "MiniCPM: Unveiling the Potential of Small Language Models
with Scalable Training Strategies", https://arxiv.org/abs/2404.06395
"""

import math
from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The learning rate and the weight decay of a run, as functions of the samples seen.

    Checkpoints store these fields, and each is named after the flag that would set it. A length
    that plays no part is 0, so that it cannot make two equal schedules differ.
    """

    lr: float  # the peak, where the warm-up ends
    min_lr: float  # the floor, where the decay ends
    lr_decay_style: str
    lr_decay_samples: int  # from the start of the run to the end of the decay
    lr_warmup_samples: float
    lr_warmup_init: float  # the rate at which the warm-up starts
    lr_wsd_decay_style: str
    lr_wsd_decay_samples: int  # the length of WSD's last phase, in which the rate decays
    decoupled_lr: float  # the peak for the word embedding and the output layer
    decoupled_min_lr: float  # the floor for the word embedding and the output layer
    weight_decay: float  # at the start of the run
    end_weight_decay: float
    weight_decay_incr_style: str
    train_samples: int  # over which the weight decay goes from its start to its end

    def rate(self, samples: int) -> float:
        """The learning rate after the schedule has seen `samples`."""
        warmup = self.lr_warmup_samples
        if warmup and samples <= warmup:
            return self.lr_warmup_init + (self.lr - self.lr_warmup_init) * samples / warmup
        if self.lr_decay_style == "constant":
            return self.lr

        end = self.lr_decay_samples
        if samples > end or end == 0:
            return self.min_lr
        if self.lr_decay_style == "inverse-square-root":
            return max(self.min_lr, self.lr * math.sqrt(max(warmup, 1) / max(samples, 1)))

        start = warmup
        style = self.lr_decay_style
        if style == "WSD":  # the rate stays at its peak until the last phase
            start = end - self.lr_wsd_decay_samples
            style = self.lr_wsd_decay_style
        progress = 0.0
        if samples > start:
            progress = (samples - start) / (end - start)
        return self.min_lr + (self.lr - self.min_lr) * _decay_curve(style, progress)

    def embedding_rate(self, samples: int) -> float:
        """The learning rate of the word embedding and the output layer after `samples`."""
        return replace(self, lr=self.decoupled_lr, min_lr=self.decoupled_min_lr).rate(samples)

    def decay(self, samples: int) -> float:
        """The weight decay after the schedule has seen `samples`."""
        if samples >= self.train_samples:
            return self.end_weight_decay
        remaining = _decay_curve(self.weight_decay_incr_style, samples / self.train_samples)
        return self.end_weight_decay + (self.weight_decay - self.end_weight_decay) * remaining


def _decay_curve(style: str, progress: float) -> float:
    """The height of a decay curve, which falls from 1 to 0 as `progress` goes from 0 to 1."""
    match style:
        case "constant":
            return 1
        case "linear":
            return 1 - progress
        case "cosine":
            return (math.cos(math.pi * progress) + 1) / 2
        case "exponential":
            return 2 * 0.5**progress - 1
        case "minus_sqrt":
            return 1 - math.sqrt(progress)
    raise ValueError(f"there is no decay style {style!r}")
