"""Put runs through seeded faults of their store, and require the unbroken run's state, bit for bit.

python -m tests.soak_store [--faults 300] [--seed 0]

The data and the checkpoints are in the store, and each start is on a machine with an empty disk.
"""

import argparse
import itertools
import os
import random
import signal
import tempfile
import threading
from collections import Counter
from pathlib import Path

from megatron_lite.storage import as_path, s3, store
from tests import faults, stores
from tests.checkpoint.helpers import SMALL, assert_same_state, at, read
from tests.ranks import train
from tests.storage.helpers import hurry, saved_in, start_on_new_machine, with_data_in

RANKS = 2
STEPS = 40
# Wide enough that each rank's file goes up in several parts, of the least size that S3 takes.
FLAGS = (
    f"{SMALL} --hidden-size 288 --lr 0.001 --hidden-dropout 0.1 --use-distributed-optimizer "
    f"--train-iters {STEPS} --save-interval 2 --keep-last-checkpoints 2"
)
PART_BYTES = 5 * 2**20
# Two faults of each start fall among this many first requests of each method.
FAULTY_REQUESTS = {"GET": 80, "HEAD": 120, "PUT": 24, "POST": 8, "DELETE": 12}

# What ends a start, with the requests at which it may strike.
ENDINGS = {
    "kill in the middle of an upload": lambda request: "partNumber" in request.query,
    "kill as an upload completes": lambda request: request.method == "POST",
    "kill in a commit": lambda request: request.method == "PUT" and "rank_" not in request.key,
    "kill in a deletion": lambda request: request.method == "DELETE",
    "store that stays away": lambda request: request.method == "PUT",
}
ENDING_WEIGHTS = (3, 1, 2, 1, 1)


def _hurry_with_small_parts():
    hurry()
    faults.replace(s3, "_PART_BYTES", PART_BYTES)


class Start:
    """One start of the job: a few requests of any kind meet a fault, and then one ends it."""

    def __init__(self, chance, counts):
        self.job = None
        self.ending = chance.choices(list(ENDINGS), ENDING_WEIGHTS)[0]
        self.has_struck = False
        self._counts = counts
        self._victims = chance.choice([[0], [1], [0, 1]])
        self._chances_left = chance.randrange(1, 14)
        self._planned = {
            (method, number): chance.choice(stores.FAULTS)
            for method, requests in FAULTY_REQUESTS.items()
            for number in chance.sample(range(requests), 2)
        }
        self._seen = Counter()
        self._lock = threading.Lock()

    def fault(self, request):
        with self._lock:
            if self.has_struck:
                return None if "kill" in self.ending else "drop"
            planned = self._planned.get((request.method, self._seen[request.method]))
            self._seen[request.method] += 1
            if planned:
                self._counts[planned] += 1
                return planned
            is_bookkeeping = ".lease" in request.key or ".readers" in request.key
            if ENDINGS[self.ending](request) and not is_bookkeeping:
                self._chances_left -= 1
            if self._chances_left == 0:
                self._strike()
        return None

    def _strike(self):
        self.has_struck = True
        self._counts[self.ending] += 1
        if "kill" in self.ending:
            for rank in self._victims:
                os.kill(self.job.processes[rank].pid, signal.SIGKILL)


def soak(bucket, scratch, count, seed):
    """Whenever a run gets to its end it is compared, and another begins. Returns the faults."""
    chance = random.Random(seed)
    counts = Counter()
    train(f"{FLAGS} {at(scratch / 'unbroken')}", RANKS).succeeded()
    unbroken = read(scratch / "unbroken", STEPS)
    flags = with_data_in(bucket, FLAGS)

    def launch(url):
        mode = chance.choice(["", "--async-save"])
        patience = {store.RETRY_VARIABLE: 3}
        words = f"{flags} {mode} {at(url)}"
        return start_on_new_machine(
            bucket, scratch, words, RANKS, _hurry_with_small_parts, patience
        )

    for number in itertools.count():
        url = f"{bucket.url}/run{number}"
        newest = 0
        while counts.total() < count and newest < STEPS:
            start = Start(chance, counts)
            bucket.page = chance.choice([None, 2])
            bucket.fault = start.fault
            start.job = launch(url)
            run = start.job.wait()
            bucket.fault = lambda request: None
            assert "Traceback" not in run.stderr, run
            assert "damaged" not in run.stdout and "missing" not in run.stdout, run
            if not start.has_struck:
                run.succeeded()
            elif "kill" not in start.ending and any(run.codes):
                run.refused("the store has failed")
            before = newest
            newest = max(saved_in(url), default=0)
            assert newest >= before, run
            if newest:
                read(as_path(url), newest)
            print(f"{counts.total()} faults so far, and step {newest} is saved", flush=True)

        launch(url).wait().succeeded()
        assert_same_state(read(as_path(url), STEPS), unbroken)
        assert not bucket.keys(f"run{number}/.uncommitted")
        assert bucket.unfinished_uploads() == [], bucket.unfinished_uploads()
        print(f"run {number} equals the unbroken one, after {counts.total()} faults", flush=True)
        if counts.total() >= count:
            return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with (
        stores.serving() as server,
        stores.Bucket(server) as bucket,
        tempfile.TemporaryDirectory() as scratch,
    ):
        os.environ.update(bucket.environment(scratch))
        counts = soak(bucket, Path(scratch), args.faults, args.seed)
    for label, count in sorted(counts.items()):
        print(f"{count:4d} {label}")


if __name__ == "__main__":
    main()
