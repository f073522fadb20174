"""Megatron's loss scaling for fp16. In other precisions the scale is a constant 1."""

from dataclasses import dataclass

from megatron_lite.config.optimizer import LossScaling
from megatron_lite.messages import UserError


@dataclass(frozen=True)
class LossScale:
    value: float
    good_steps: int = 0  # since the last overflow or doubling
    overflows: int = 0  # since the last doubling

    @classmethod
    def initial(cls, config: LossScaling) -> "LossScale":
        return cls(config.initial)

    def after_step(self, overflowed: bool, config: LossScaling) -> "LossScale":
        if not config.is_dynamic:
            return self
        if not overflowed:
            if self.good_steps + 1 >= config.window:
                return LossScale(self.value * 2)
            return LossScale(self.value, self.good_steps + 1, self.overflows)
        if self.overflows + 1 < config.hysteresis:
            return LossScale(self.value, 0, self.overflows + 1)
        if self.value <= config.minimum:
            raise UserError(
                f"gradients overflow even at --min-loss-scale {config.minimum:g}; "
                "go on from the last checkpoint with --bf16 or a lower --lr"
            )
        return LossScale(max(self.value / 2, config.minimum), 0, self.overflows + 1)
