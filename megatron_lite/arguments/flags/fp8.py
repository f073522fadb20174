"""Which products are made in FP8, and how their operands are scaled."""

from dataclasses import dataclass

from megatron_lite.arguments.flag import flag
from megatron_lite.messages import UserError

RECIPES = "delayed", "tensorwise", "rowwise", "blockwise"


@dataclass(frozen=True, kw_only=True)
class Fp8Config:
    """FP8."""

    fp8_format: str | None = flag(
        None,
        "the blocks' linear layers multiply in e4m3; hybrid has e5m2 for gradients",
        choices=("e4m3", "hybrid"),
    )
    fp8_recipe: str = flag(
        "delayed",
        "one scale for each tensor, each row or each block of 128; delayed is met by tensorwise, "
        "and mxfp8 and custom are refused",
        choices=(*RECIPES, "mxfp8", "custom"),
    )
    fp8_wgrad: bool = flag(
        True,
        "make the weights' gradients without FP8",
        names=("--no-fp8-wgrad", "--disable-fp8-wgrad"),
    )
    first_last_layers_bf16: bool = flag(False, "no FP8 in the first and last layers")
    num_layers_at_start_in_bf16: int = flag(1, "how many of the first")
    num_layers_at_end_in_bf16: int = flag(1, "how many of the last")

    def __post_init__(self) -> None:
        if self.fp8_format and self.fp8_recipe not in RECIPES:
            raise UserError(
                f"--fp8-recipe {self.fp8_recipe} is not built; use tensorwise, rowwise or blockwise"
            )

    def layers(self, count: int) -> range:
        """Which of `count` layers multiply in FP8."""
        if self.fp8_format and self.first_last_layers_bf16:
            return range(self.num_layers_at_start_in_bf16, count - self.num_layers_at_end_in_bf16)
        return range(count if self.fp8_format else 0)
