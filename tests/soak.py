"""Put runs through seeded random faults, and require the unbroken run's state, bit for bit.

python -m tests.soak [--faults 1000] [--ranks 4] [--seed 0] [--parts 4]
"""

import argparse
import contextlib
import itertools
import math
import os
import random
import resource
import signal
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.checkpoint.helpers import SMALL, assert_same_state, at, curve, flip, read, saved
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
SIGNALS = {"SIGTERM": signal.SIGTERM, "SIGHUP": signal.SIGHUP, "Ctrl-C": signal.SIGINT}
NO_FAULTS = "planned stop", "suspension"  # these are tallied, but nothing has gone wrong
STEP = r"\] iteration"


class Soak:
    """Each start may meet damage and a suspension, and is then ended by a fault or a plan."""

    def __init__(self, ranks, steps, seed):
        self.ranks, self.steps, self.chance = ranks, steps, random.Random(seed)
        self.counts, self.start_seconds, self.step_seconds = Counter(), 0, 0

    def launch(self, folder, more=""):
        flags = f"{FLAGS} {LAYOUTS[self.ranks]} --train-iters {self.steps} {at(folder)} {more}"
        return start(f"{flags} --tensorboard-dir {folder}/tb", self.ranks)

    def unbroken(self, folder):
        job, began = self.launch(folder), time.monotonic()
        job.wait_for(STEP)
        self.start_seconds = time.monotonic() - began
        losses = list(job.wait().succeeded().losses.values())
        self.step_seconds = (time.monotonic() - began - self.start_seconds) / self.steps
        assert losses[-1] < losses[0] - 0.3, "the run must learn"
        assert read(folder, self.steps).manifest.progress["optimizer_steps"] < self.steps

    def start_with_faults(self, folder):
        """Returns whether the run got to its end."""
        chance, mode = self.chance, self.chance.choice(["", "--async-save"])
        fault = chance.choice(["kill", "kill", *SIGNALS, "full disk", "planned stop"])
        damaged = chance.random() < 0.5 and self.damage(folder)
        job = self.launch(folder, f"{mode} {'--exit-interval 3' * (fault == 'planned stop')}")
        if fault == "kill" and chance.random() < 0.3 and not damaged:
            self.pause(self.start_seconds)
        else:
            job.wait_for(f"{STEP}|on test set|passed over")
        if chance.random() < 0.7:
            self.suspend(job)
        self.pause(2 * self.step_seconds)
        run, has_struck = self.strike(job, fault)
        assert ("damaged" in run.stdout) == bool(damaged) and "Traceback" not in run.stderr, run
        if has_struck:
            self.count(fault if has_struck is True else f"{fault} {has_struck}")
            self.counts[f"  that ended a start with {mode or 'blocking saves'}"] += 1
            self.counts["  that left a save or deletion half done"] += any(folder.glob(".unfin*"))
        return "on test set" in run.stdout

    def strike(self, job, fault):
        victims = self.victims(job)
        if fault == "kill":
            self.send(victims, signal.SIGKILL)
            run = _end_as_a_launcher_would(job)
            is_dead = all(victim.exitcode == -signal.SIGKILL for victim in victims)
            return run, is_dead and ("of one rank" if len(victims) == 1 else "of all ranks")
        if fault == "full disk":
            for victim in victims:
                with contextlib.suppress(ProcessLookupError):
                    resource.prlimit(victim.pid, resource.RLIMIT_FSIZE, (30_000, 30_000))
            run = job.wait()
            return run, any(run.codes) and bool(run.refused("File too large"))
        status = 0
        if fault in SIGNALS:
            self.send(victims, SIGNALS[fault])
            status = -SIGNALS[fault]
        run = job.wait()
        if stopped := "exiting program" in run.stdout:
            assert set(run.codes) == {status}, run
            last = max(run.figures("consumed samples"), default=self.steps)
            assert f"iteration {last} is safe" in run.stdout, run
        else:
            assert "on test set" in run.stdout, run
        return run, stopped

    def damage(self, folder):
        """One bit of the newest checkpoint, if there is one before it."""
        if len(iterations := saved(folder)) < 2:
            return False
        path = self.chance.choice(sorted(read(folder, iterations[-1]).folder.iterdir()))
        flip(path, self.chance.randrange(path.stat().st_size), 1 << self.chance.randrange(8))
        self.count("damaged newest checkpoint")
        return True

    def suspend(self, job):
        victims = self.victims(job)
        if self.send(victims, signal.SIGSTOP):
            self.count("suspension")
        self.pause(2 * self.step_seconds)
        self.send(victims, signal.SIGCONT)

    def victims(self, job):
        return self.chance.choice([job.processes, [self.chance.choice(job.processes)]])

    def send(self, victims, number):
        alive = [victim for victim in victims if victim.is_alive()]
        for victim in alive:
            with contextlib.suppress(ProcessLookupError):
                os.kill(victim.pid, number)
        return alive

    def pause(self, most):
        time.sleep(self.chance.random() * most)

    def count(self, event):
        self.counts[event] += 1
        if event not in NO_FAULTS:
            self.counts["faults"] += 1


def soak(scratch, faults, ranks, steps=60, seed=0):
    """Whenever a run gets to its end it is compared, and another begins. Returns the counts."""
    soaking, unbroken = Soak(ranks, steps, seed), scratch / "unbroken"
    soaking.unbroken(unbroken)
    for number in itertools.count():
        folder = scratch / f"run{number}"
        while soaking.counts["faults"] < faults and not soaking.start_with_faults(folder):
            pass
        soaking.launch(folder).wait().succeeded()
        assert_same_state(read(folder, steps), read(unbroken, steps))
        assert curve(folder / "tb") == curve(unbroken / "tb")
        # A validation that a fault cuts short is not made again.
        points = [curve(each / "tb", "lm loss validation") for each in (folder, unbroken)]
        assert points[0] == [point for point in points[1] if point in points[0]]
        soaking.counts["runs equal to the unbroken one"] += 1
        print(f"seed {seed}: {soaking.counts['faults']} faults so far", flush=True)
        if soaking.counts["faults"] >= faults:
            return soaking.counts


def soak_in_parts(scratch, faults, ranks, seed, parts):
    """Share the faults among soaks that run at once, since each of them mostly waits."""

    def part(number):
        folder = scratch / f"part{number}"
        folder.mkdir()
        return soak(folder, math.ceil(faults / parts), ranks, seed=seed + number)

    with ThreadPoolExecutor(parts) as pool:
        return sum(pool.map(part, range(parts)), Counter())


def _end_as_a_launcher_would(job):
    deadline = time.monotonic() + 0.3
    for process in job.processes:
        process.join(max(0, deadline - time.monotonic()))
        process.kill()
    return job.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--ranks", type=int, default=4, choices=LAYOUTS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--parts", type=int, default=4)
    with tempfile.TemporaryDirectory() as scratch:
        counts = soak_in_parts(Path(scratch), **vars(parser.parse_args()))
        for label, count in sorted(counts.items()):
            print(f"{count:4d} {label}")
