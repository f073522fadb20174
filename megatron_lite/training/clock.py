"""When a save is due by the clock, so that a crash costs little in a run with no interval."""

import math
import time

from megatron_lite.arguments.flags.checkpoint import CLOCK_MINUTES, CheckpointConfig

TRAINING_PER_SAVING = 20  # by default, slow saves come so seldom that they cost 5% of the time


class SaveClock:
    def __init__(self, config: CheckpointConfig) -> None:
        self._config = config
        self.restart()

    def restart(self, seconds_of_saving: float = 0.0) -> None:
        """Count from now, when training begins or a save has ended."""
        config = self._config
        if config.save_interval_in_mins:
            seconds = 60 * config.save_interval_in_mins
        elif config.save and config.save_interval:
            seconds = math.inf
        else:
            seconds = max(60 * CLOCK_MINUTES, TRAINING_PER_SAVING * seconds_of_saving)
        self._deadline = time.monotonic() + seconds

    @property
    def is_due(self) -> bool:
        """On this rank. Another's clock may differ."""
        return time.monotonic() > self._deadline
