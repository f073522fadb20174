"""The flags of FP8 training: which matmuls run in FP8, and how their operands are scaled."""

from dataclasses import dataclass

from megatron_lite.arguments.flag import flag, on_by_default
from megatron_lite.messages import UserError

BUILT_FP8_RECIPES = ("delayed", "tensorwise", "rowwise", "blockwise")


@dataclass(frozen=True, kw_only=True)
class Fp8Config:
    """Training in FP8."""

    fp8_format: str | None = flag(
        None,
        "run the matmuls of the blocks' linear layers in FP8: e4m3 for all operands, or hybrid, "
        "with e5m2 for gradients",
        choices=("e4m3", "hybrid"),
    )
    fp8_recipe: str = flag(
        "delayed",
        "scaling of FP8 operands: one scale for each tensor, each row or each block of 128; "
        "delayed runs as tensorwise, and mxfp8 and custom are refused",
        choices=(*BUILT_FP8_RECIPES, "mxfp8", "custom"),
    )
    fp8_wgrad: bool = on_by_default(
        "compute the weights' gradients in FP8",
        instead="use the run's own precision for them",
        names=("--no-fp8-wgrad", "--disable-fp8-wgrad"),
    )
    first_last_layers_bf16: bool = flag(False, "keep the first and last layers out of FP8")
    num_layers_at_start_in_bf16: int = flag(
        1, "layers at the model's start that --first-last-layers-bf16 keeps out of FP8"
    )
    num_layers_at_end_in_bf16: int = flag(
        1, "layers at the model's end that --first-last-layers-bf16 keeps out of FP8"
    )
    keep_mtp_in_bf16: bool = flag(False, "keep the blocks of multi-token prediction out of FP8")

    def __post_init__(self) -> None:
        if self.fp8_format and self.fp8_recipe not in BUILT_FP8_RECIPES:
            raise UserError(
                f"--fp8-recipe {self.fp8_recipe} is not built; use tensorwise, rowwise or blockwise"
            )

    def layers(self, count: int) -> range:
        """Return those of a model's `count` layers whose matmuls run in FP8."""
        if not self.fp8_format:
            return range(0)
        if self.first_last_layers_bf16:
            return range(self.num_layers_at_start_in_bf16, count - self.num_layers_at_end_in_bf16)
        return range(count)
