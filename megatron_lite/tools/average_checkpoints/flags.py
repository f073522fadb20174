"""The flags of the tool that averages checkpoints."""

from dataclasses import dataclass

from megatron_lite.arguments.flag import REQUIRED, at_most_one, flag
from megatron_lite.storage import AnyPath


@dataclass(frozen=True, kw_only=True)
class AverageConfig:
    """Averaging."""

    load: tuple[AnyPath, ...] = flag(
        REQUIRED, "the folder of each run whose checkpoints are averaged"
    )
    ckpt_step: tuple[int, ...] = flag(
        (), "the steps to take from each run; by default its newest", at_least=0
    )
    last: int | None = flag(None, "take this many of each run's newest checkpoints", at_least=1)
    save: AnyPath = flag(REQUIRED, "the folder for the average, which must hold no checkpoint yet")
    overwrite: bool = flag(False, "move other checkpoints in --save aside; never those of --load")
    allow_unrelated: bool = flag(False, "average runs that are not known to share an ancestor")

    def __post_init__(self) -> None:
        at_most_one(self, "ckpt_step", "last")
