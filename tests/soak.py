"""Kill a run at seeded random moments, and require the unbroken run's state, bit for bit.

python -m tests.soak [--kills 50] [--ranks 4] [--seed 0]
"""

import argparse
import itertools
import random
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.checkpoint.helpers import SMALL, assert_same_state, at, curve, read
from tests.ranks import start

# The loss scale starts where the run learns, and doubles often enough to overflow now and then.
FLAGS = (
    f"{SMALL} --hidden-dropout 0.1 --attention-dropout 0.1 --fp16 --initial-loss-scale 524288 "
    "--loss-scale-window 2 --use-distributed-optimizer --eval-interval 5 --eval-iters 1 "
    "--save-interval 1 --keep-last-checkpoints 2"
)
LAYOUTS = {
    2: "",
    4: "--pipeline-model-parallel-size 2",
    8: "--pipeline-model-parallel-size 2 --tensor-model-parallel-size 2 --sequence-parallel",
}
STEP = r"\] iteration"


def soak(scratch, kills, ranks, steps=60, seed=0):
    """Whenever a run gets to its end it is compared, and another begins. Returns the counts."""
    chance, counts = random.Random(seed), Counter()

    def launch(folder, mode=""):
        flags = f"{FLAGS} {LAYOUTS[ranks]} --train-iters {steps} {at(folder)} {mode}"
        return start(f"{flags} --tensorboard-dir {folder}/tb", ranks)

    unbroken, began = launch(scratch / "unbroken"), time.monotonic()
    unbroken.wait_for(STEP)
    start_seconds = time.monotonic() - began
    losses = list(unbroken.wait().succeeded().losses.values())
    step_seconds = (time.monotonic() - began - start_seconds) / steps
    expected = read(scratch / "unbroken", steps)
    assert losses[-1] < losses[0] - 0.3, "the run must learn"
    assert expected.manifest.progress["optimizer_steps"] < steps, "some steps must overflow"

    for number in itertools.count():
        folder, is_finished = scratch / f"run{number}", False
        while not is_finished:
            mode = chance.choice(["", "--async-save"])
            is_early, share = chance.random() < 0.2, chance.random()
            victims = chance.choice([range(ranks), [chance.randrange(ranks)]])
            job = launch(folder, mode)
            if counts["kills"] == kills:
                job.wait().succeeded()
                break
            if not is_early:
                job.wait_for(f"{STEP}|on test set")
            time.sleep(share * (start_seconds if is_early else 4 * step_seconds))
            for rank in victims:
                job.processes[rank].kill()
            run = _end_as_a_launcher_would(job)
            assert "damaged" not in run.stdout and "Traceback" not in run.stderr, run
            is_finished = "on test set" in run.stdout
            if all(run.codes[rank] == -signal.SIGKILL for rank in victims):
                counts["kills"] += 1
                counts["of one rank" if len(victims) == 1 else "of all ranks"] += 1
                counts["asynchronous" if mode else "blocking"] += 1
                counts["before the first step"] += "] iteration" not in run.stdout
                counts["that left a save or deletion half done"] += any(folder.glob(".unfinished*"))
        assert_same_state(read(folder, steps), expected)
        for tag in "lm loss", "lm loss validation":
            assert curve(folder / "tb", tag) == curve(scratch / "unbroken/tb", tag)
        counts["runs equal to the unbroken one"] += 1
        if counts["kills"] == kills:
            return counts


def _end_as_a_launcher_would(job):
    deadline = time.monotonic() + 0.3
    for process in job.processes:
        process.join(max(0, deadline - time.monotonic()))
        process.kill()
    return job.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--ranks", type=int, default=4, choices=LAYOUTS)
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory() as scratch:
        for label, count in soak(Path(scratch), **vars(parser.parse_args())).items():
            print(f"{count:4d} {label}")
