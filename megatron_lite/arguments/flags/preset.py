"""The flags that choose a preset. `arguments/preset_rules.py` has its rules."""

from dataclasses import dataclass

from megatron_lite.arguments.flag import flag

FAST = "fast"
FAST_LLAMA = "fast-llama"


@dataclass(frozen=True, kw_only=True)
class PresetConfig:
    """Presets, which set the other flags from one dial."""

    preset: str | None = flag(
        None,
        "set the model, batch, rates and length from --num-layers or --train-minutes, where no "
        "flag gives them; fast reaches a loss soonest, and fast-llama exports to transformers",
        choices=(FAST, FAST_LLAMA),
    )
    preset_without: tuple[str, ...] = flag(
        (),
        "flags, named without their dashes, that --preset is to leave at their defaults",
        adds_up=True,
    )
    train_minutes: float | None = flag(
        None,
        "with --preset, time some steps on this machine, and choose the length that takes this "
        "many minutes, and also --num-layers unless that is given",
        above=0,
        at_most=1_000_000,
    )
