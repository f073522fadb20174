"""Running real launchers, and reading their output as that of a run."""

import os
import shlex
import signal
import subprocess
import sys

import pytest

from tests.ranks import GPT2, REFERENCE, ROOT, Run

PYTHON = shlex.quote(sys.executable)
TORCHRUN = f"{PYTHON} -m torch.distributed.run"
OPEN_MPI = "mpirun.openmpi --allow-run-as-root --oversubscribe"

IS_THOROUGH = "TEST_CLUSTER" in os.environ
slow = pytest.mark.skipif(not IS_THOROUGH, reason="slow; make test-launchers runs it")


def reference_flags(cache):
    layout = "--tensor-model-parallel-size 2 --no-compile --device cpu"
    return f"{GPT2} {layout} --data-cache-path {cache} --no-save"


def script(cache):
    return f"{shlex.quote(str(ROOT / 'pretrain_gpt.py'))} {reference_flags(cache)}"


def begin(command, cwd=REFERENCE, **variables):
    return subprocess.Popen(
        shlex.split(command),
        cwd=cwd,
        env=os.environ | {"OMP_NUM_THREADS": "1"} | {k: str(v) for k, v in variables.items()},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def finish(*processes, timeout=400):
    try:
        outputs = [process.communicate(timeout=timeout) for process in processes]
    finally:
        for process in processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)
    stdout, stderr = ("".join(texts) for texts in zip(*outputs, strict=True))
    return Run(stdout, stderr, [process.returncode for process in processes], [])


def launch(command, **options):
    return finish(begin(command, **options))


def as_elastic(nodes, most_nodes):
    """The variables of a worker under `torchrun --nnodes 1:MOST`, while the job has `nodes`."""
    return {
        "PET_NNODES": f"1:{most_nodes}",
        "PET_RDZV_BACKEND": "c10d",
        "GROUP_WORLD_SIZE": str(nodes),
        "TORCHELASTIC_RUN_ID": "test",
        "TORCHELASTIC_MAX_RESTARTS": "9",
    }
