"""How the checks start their runs. Each is a real command, in a process of its own.

`python -m tests.gpu_check.runs FLAGS` starts a run as one rank that issues every collective.
"""

import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from functools import partial

from benchmarks.measure import launcher
from tests.ranks import REFERENCE, ROOT, Run, free_port

CHECK_SECONDS = 400
STOP_SECONDS = 60  # torchrun itself waits 30 for its ranks, and then kills them
LONE_RANK = __name__  # to give to `Node.train` as its `module`


def python(words, timeout=CHECK_SECONDS, cwd=REFERENCE, variables=None):
    """Run `python WORDS`, which must succeed in time and stay compiled, and return its output."""
    with subprocess.Popen(
        [sys.executable, *words],
        cwd=cwd,
        env=_environment(variables or {}),
        text=True,
        start_new_session=True,  # so that a timeout can signal its whole process group
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"{_stop(process)}\nnot done after {timeout} seconds") from None
    run = Run(stdout, stderr, codes=[process.returncode], results=[]).succeeded()
    assert run.stayed_compiled, stdout + stderr
    return run


def _stop(process):
    """End a command that hangs, and return what it printed."""
    os.killpg(process.pid, signal.SIGTERM)  # first, so that a launcher ends its ranks
    try:
        return "".join(process.communicate(timeout=STOP_SECONDS))
    except subprocess.TimeoutExpired as expired:
        os.killpg(process.pid, signal.SIGKILL)
        return ((expired.stdout or b"") + (expired.stderr or b"")).decode(errors="replace")


def _environment(variables):
    """This process's environment, with the checkout first on Python's path, and `variables`."""
    path = str(ROOT)
    if os.environ.get("PYTHONPATH"):
        path += os.pathsep + os.environ["PYTHONPATH"]
    return {**os.environ, "PYTHONPATH": path, **variables}


@dataclass(frozen=True)
class Node:
    """The machine that is being checked."""

    device: str
    gpus: int
    is_simulated: bool = False
    lacks_values: bool = False  # every value on the simulated device reads as 0

    @property
    def has_values(self):
        """Whether the device's results are computed, and so can be compared."""
        return not self.lacks_values

    @property
    def has_real_gpus(self):
        return self.gpus > 0 and not self.is_simulated

    def has_gpus_for(self, ranks):
        """Whether each rank gets a GPU of its own, which NCCL needs."""
        return ranks <= self.gpus

    def train(self, flags, ranks=1, module="pretrain_gpt", variables=None):
        """Train on this node. A run fails if it gives up CUDA graphs."""
        flags += f" --device {self.device}"
        if not self.has_gpus_for(ranks):
            flags += " --distributed-backend gloo"
        flags += " --no-save"  # or the run would leave its weights in the checkout
        if "--no-compile" not in flags:
            flags += " --force-compile"  # which a short run on CPUs needs

        run = python([*launcher(ranks), "-m", module, *flags.split()], variables=variables)
        assert run.losses, run.stdout
        assert "going on without" not in run.stdout, run.stdout
        return run


CPU = Node("cpu", gpus=0)


def be_a_lone_rank(flags):
    """Train as one rank that issues every collective, though each of its groups has only itself."""
    import torch.distributed as dist

    import pretrain_gpt
    from megatron_lite.runtime import process
    from tests.faults import replace

    dist.init_process_group("gloo", f"tcp://127.0.0.1:{free_port()}", rank=0, world_size=1)
    replace(process, "make_groups", partial(process.make_groups, skip_lone_groups=False))
    pretrain_gpt.main(flags)


if __name__ == "__main__":
    be_a_lone_rank(sys.argv[1:])
