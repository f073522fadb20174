"""Megatron's loss scaling for fp16. In other precisions the scale is a constant 1."""

from dataclasses import dataclass

from megatron_lite.arguments.flags.optimizer import PrecisionConfig
from megatron_lite.messages import UserError


@dataclass(frozen=True)
class LossScale:
    value: float
    good_steps: int = 0  # since the last overflow or doubling
    overflows: int = 0  # since the last doubling

    @classmethod
    def initial(cls, config: PrecisionConfig) -> "LossScale":
        return cls((config.loss_scale or config.initial_loss_scale) if config.fp16 else 1.0)

    def after_step(self, overflowed: bool, config: PrecisionConfig) -> "LossScale":
        if not config.dynamic:
            return self
        if not overflowed:
            if self.good_steps + 1 >= config.loss_scale_window:
                return LossScale(self.value * 2)
            return LossScale(self.value, self.good_steps + 1, self.overflows)
        if self.overflows + 1 < config.hysteresis:
            return LossScale(self.value, 0, self.overflows + 1)
        if self.value <= config.min_loss_scale:
            raise UserError(
                f"gradients overflow even at --min-loss-scale {config.min_loss_scale:g}; "
                "go on from the last checkpoint with --bf16 or a lower --lr"
            )
        return LossScale(max(self.value / 2, config.min_loss_scale), 0, self.overflows + 1)
