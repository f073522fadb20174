"""Real ranks for tests, forked from a server that has imported torch, and so quick to start."""

import json
import multiprocessing
import os
import pickle
import re
import socket
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

REFERENCE = Path(__file__).parent / "reference"
ROOT = Path(__file__).parent.parent

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["tests.preload"])


def reserved_port():
    """A socket that keeps its port from other jobs, though rank 0 can still listen there."""
    reservation = socket.socket()
    reservation.bind(("127.0.0.1", 0))
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return reservation


def free_port():
    with reserved_port() as reservation:
        return reservation.getsockname()[1]


@dataclass
class Run:
    """What a job's ranks printed, how each exited, and what each returned."""

    stdout: str
    stderr: str
    codes: list
    results: list

    def succeeded(self):
        assert self.codes == [0] * len(self.codes), self.stderr or self.stdout
        return self

    def refused(self, *words):
        """Every rank failed, with one message that has these words, and no traceback."""
        assert all(self.codes), (self.codes, self.stdout, self.stderr)
        assert "Traceback" not in self.stderr, self.stderr
        assert len(re.findall(r"^error: ", self.stderr, re.MULTILINE)) == 1, self.stderr
        assert all(word in self.stderr for word in words), self.stderr
        return self

    def figures(self, label):
        """A figure of the log lines, by iteration."""
        lines = re.findall(rf"iteration +(\d+)/ *\d+ \|.* {re.escape(label)}: *(\S+)", self.stdout)
        return {int(iteration): float(value) for iteration, value in lines}

    @property
    def stayed_compiled(self):
        """Whether no rank said that it runs eagerly instead."""
        return "without compilation" not in self.stdout + self.stderr

    @property
    def losses(self):
        return self.figures("lm loss")

    @property
    def evaluations(self):
        lines = re.findall(
            r"validation loss at iteration (.*?) \| lm loss value: (\S+)", self.stdout
        )
        return {label: float(value) for label, value in lines}


class Job:
    """`function(*arguments)` on each of `ranks` processes, set up as a launcher would."""

    def __init__(self, ranks, function, *arguments, cwd=REFERENCE, environment=None):
        self._scratch = tempfile.TemporaryDirectory()
        self._folder = Path(self._scratch.name)
        shared = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1"}
        self._reservation = reserved_port()
        port = self._reservation.getsockname()[1]
        shared |= {"MASTER_PORT": port, "OMP_NUM_THREADS": 1, **(environment or {})}
        self.processes = []
        for name in ("stdout", "stderr"):
            (self._folder / name).touch()
        for rank in range(ranks):
            variables = {**os.environ, "RANK": rank, "LOCAL_RANK": rank, **shared}
            task = (variables, cwd, self._folder, function, arguments)
            self.processes.append(_forks.Process(target=_be_a_rank, args=task, daemon=True))
            self.processes[-1].start()

    @property
    def stdout(self):
        return (self._folder / "stdout").read_text()

    def wait_for(self, pattern, timeout=120):
        deadline = time.monotonic() + timeout
        while not re.search(pattern, self.stdout):
            is_running = any(process.is_alive() for process in self.processes)
            if not is_running or time.monotonic() > deadline:
                run = self.wait(0)
                assert re.search(pattern, run.stdout), (pattern, run)
            time.sleep(0.005)

    def wait(self, timeout=300):
        deadline = time.monotonic() + timeout
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        hung = [process for process in self.processes if process.is_alive()]
        for process in hung:
            process.kill()
        self._reservation.close()
        stderr = (self._folder / "stderr").read_text()
        assert not hung, f"{len(hung)} ranks hung\n{self.stdout}\n{stderr}"
        files = [self._folder / f"result{rank}" for rank in range(len(self.processes))]
        results = [pickle.loads(file.read_bytes()) if file.exists() else None for file in files]
        return Run(self.stdout, stderr, [p.exitcode for p in self.processes], results)


def _be_a_rank(variables, cwd, folder, function, arguments):
    import torch

    os.environ.update({name: str(value) for name, value in variables.items()})
    os.chdir(cwd)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_APPEND), descriptor)
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    result = function(*arguments)
    (folder / f"result{os.environ['RANK']}").write_bytes(pickle.dumps(result))


def _pretrain(words, before):
    import pretrain_gpt

    if Path.cwd().samefile(REFERENCE) and "--save" not in words:
        words = [*words, "--no-save"]  # or the run would leave its weights in the checkout
    after = before() if before else None
    result = pretrain_gpt.main(words, owns_process=True)
    return after() if after else result


def start(flags, ranks=1, *, before=None, compiled=False, **options):
    """Start `pretrain_gpt.py` on the CPU. Each rank first calls `before`, which may return a
    function to call afterwards for the rank's result."""
    mode = "--force-compile" if compiled else "--no-compile"
    words = ["--device", "cpu", mode, *str(flags).split()]
    return Job(ranks, _pretrain, words, before, **options)


def train(flags, ranks=1, **options):
    return start(flags, ranks, **options).wait()


def recorded(name):
    """One of Megatron-Core's reference runs: its flags and figures."""
    return json.loads((REFERENCE / f"run_{name}.json").read_text())


GPT2 = recorded("gpt2")["flags"]
FROM_SEED = GPT2.replace("--init-from-hf tiny_gpt2 ", "")


def assert_follows(run, name, tolerance=1e-4, steps=range(1, 21)):
    """The run logged these steps of a reference run, and the evaluations among them."""
    expected = recorded(name)
    losses, norms = run.succeeded().losses, run.figures("grad norm")
    rates = run.figures("learning rate")
    assert list(losses) == list(steps)
    for step in (expected["steps"][n - 1] for n in steps):
        n = step["iteration"]
        assert abs(losses[n] - step["lm_loss"]) <= tolerance, (n, losses[n], step)
        assert abs(norms[n] - step["grad_norm"]) <= 0.001 + 10 * tolerance, (n, norms[n], step)
        assert abs(rates[n] - step["learning_rate"]) <= 1e-6 * step["learning_rate"], (n, step)
    for label in (
        key for key in expected["steps"][0] if key.endswith(("_balancing_loss", "z_loss"))
    ):
        logged = run.figures(label)
        for n in steps:
            assert abs(logged[n] - expected["steps"][n - 1][label]) <= tolerance, (n, label, logged)
    evaluations = {n: loss for n, loss in expected["validation_loss"].items() if int(n) in steps}
    if 20 in steps:
        evaluations["20 on test set"] = expected["test_loss"]
    for label, loss in evaluations.items():
        assert abs(run.evaluations[label] - loss) <= tolerance, (label, run.evaluations, loss)
