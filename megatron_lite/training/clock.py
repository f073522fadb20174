"""When a save is due by the clock, so that a crash costs little in a run with no interval."""

import math
import time

from megatron_lite.arguments.flags.checkpoint import CLOCK_MINUTES, CheckpointConfig

# By default, a run trains at least this many times as long as a save takes: a cost of 5%.
TRAINING_PER_SAVING = 20


class SaveClock:
    """A timer that runs out when the next temporary checkpoint is due."""

    def __init__(self, config: CheckpointConfig) -> None:
        self._config = config
        self.restart()

    def restart(self, seconds_of_saving: float = 0.0) -> None:
        """Restart the timer, as training begins or after a save that took `seconds_of_saving`."""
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
        """Whether the timer has run out on this rank. Another rank's clock may differ."""
        return time.monotonic() > self._deadline
