"""Megatron's dynamic loss scaling for fp16. In other precisions the scale is a constant 1.

Micikevicius et al., "Mixed Precision Training", https://arxiv.org/abs/1710.03740
"""

from dataclasses import dataclass

from megatron_lite.config.optimizer import LossScaling
from megatron_lite.messages import UserError


@dataclass(frozen=True)
class LossScale:
    """The present loss scale, and the counts that decide when it doubles or halves."""

    value: float
    good_steps: int = 0  # since the last overflow or doubling
    overflows: int = 0  # since the last doubling

    @classmethod
    def initial(cls, config: LossScaling) -> "LossScale":
        return cls(config.initial)

    def after_step(self, overflowed: bool, config: LossScaling) -> "LossScale":
        """The loss scale for the next step, given whether this step's gradient overflowed."""
        if not config.is_dynamic:
            return self
        if overflowed:
            return self._after_overflow(config)
        return self._after_good_step(config)

    def _after_good_step(self, config: LossScaling) -> "LossScale":
        """Count a step that did not overflow, and double the scale after a window of them."""
        good_steps = self.good_steps + 1
        if good_steps >= config.window:
            return LossScale(self.value * 2)
        return LossScale(self.value, good_steps=good_steps, overflows=self.overflows)

    def _after_overflow(self, config: LossScaling) -> "LossScale":
        """Count an overflow, and halve the scale once the hysteresis is used up."""
        overflows = self.overflows + 1
        if overflows < config.hysteresis:
            return LossScale(self.value, overflows=overflows)
        if self.value <= config.minimum:
            raise UserError(
                f"gradients overflow even at --min-loss-scale {config.minimum:g}; "
                "go on from the last checkpoint with --bf16 or a lower --lr"
            )
        return LossScale(max(self.value / 2, config.minimum), overflows=overflows)
