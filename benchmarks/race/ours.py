"""Our side of the race: `pretrain_gpt.py`, timed as the peer is.

python -m benchmarks.race.ours FOLDER FLAGS...

It prints its curve as JSON: the seconds of training, and the validation loss by then.
"""

import contextlib
import io
import json
import logging
import re
import sys
import time
from pathlib import Path

import pretrain_gpt
from benchmarks.race.corpus import VOCABULARY
from megatron_lite.messages import log

STEP = re.compile(r"iteration +(\d+)/")
VALIDATION = re.compile(r"validation loss at iteration .*? value: (\S+)")


class Curve(logging.Filter):
    """Reads a run's log as it is written. Validation and the first step are not timed."""

    def __init__(self) -> None:
        super().__init__()
        self.points: dict[float, float] = {}
        self._seconds = 0.0
        self._last_line = 0.0

    def filter(self, record: logging.LogRecord) -> bool:
        now = time.process_time()
        line = record.getMessage()
        step = STEP.search(line)
        if step and int(step[1]) > 1:
            self._seconds += now - self._last_line
        validation = VALIDATION.search(line)
        if validation:
            self.points[self._seconds] = float(validation[1])
        self._last_line = now
        return True


def main(folder: Path, flags: list[str]) -> None:
    curve = Curve()
    log.addFilter(curve)
    tokenizer = ["--tokenizer-type", "NullTokenizer", "--vocab-size", VOCABULARY - 1]  # it adds one
    job = ["--device", "cpu", "--log-interval", 1, "--full-validation", "--no-save"]
    with contextlib.redirect_stdout(io.StringIO()):
        pretrain_gpt.main([str(word) for word in ["--data-dir", folder, *tokenizer, *job, *flags]])
    print(json.dumps(list(curve.points.items())))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
