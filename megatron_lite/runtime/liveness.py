"""The two signs of a broken job that a rank looks for: a silent neighbour, and its own stall.

Both are sampled every POLL_SECONDS. They count time in samples and not by the clock, so that a
job that was suspended can be continued.
"""

from types import FrameType
from typing import TYPE_CHECKING

from megatron_lite.runtime.job import Job

if TYPE_CHECKING:
    from torch.distributed import Store

POLL_SECONDS = 0.5


class Heartbeat:
    """Counts this rank's heartbeats in the store, and measures how long the next rank has had none.

    The ranks form a ring, so that each is watched by exactly one other.
    """

    def __init__(self, store: "Store") -> None:
        self._store = store
        self._neighbour_beats = 0
        self.silent_seconds = 0.0

    def beat(self, job: Job) -> None:
        """Add a beat of this rank's, and update `silent_seconds` from the next rank's count."""
        neighbour = (job.rank + 1) % job.world_size
        self._store.add(f"heartbeats {job.rank}", 1)
        beats = self._store.add(f"heartbeats {neighbour}", 0)  # `get` would block on a missing key
        if beats == self._neighbour_beats:
            self.silent_seconds += POLL_SECONDS
        else:
            self.silent_seconds = 0.0
        self._neighbour_beats = beats


class StallTimer:
    """Measures how long a thread has stood at one bytecode instruction of one frame."""

    def __init__(self) -> None:
        self._frame_id: int | None = None
        self._instruction: int | None = None
        self._held_frame: FrameType | None = None
        self.stalled_seconds = 0.0

    def sample(self, frame: FrameType, limit: float) -> None:
        """Update `stalled_seconds` from the thread's current frame. It may stall for `limit`."""
        instruction = frame.f_lasti
        if id(frame) == self._frame_id and instruction == self._instruction:
            self.stalled_seconds += POLL_SECONDS
        else:
            self.stalled_seconds = 0.0
        self._frame_id = id(frame)
        self._instruction = instruction

        # A later frame may get the id of a freed one, and so look like a stall. Holding the frame
        # rules that out, but keeps its tensors alive, so it is held only when the limit is near.
        self._held_frame = frame if self.stalled_seconds > limit / 2 else None
