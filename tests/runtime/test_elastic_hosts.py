"""Three hosts, each a real torchrun with folders of its own, that leave and join one job."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

from tests.launchers.holds import Holds, wait_until
from tests.ranks import GPT2, REFERENCE, ROOT, Run, assert_follows
from tests.runtime.commands import PYTHON, TORCHRUN, begin

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not Path("/proc").is_dir(), reason="no /proc")]

SAVE_INTERVAL = 5
# torchrun's own waits, shortened: for more nodes, and for a silent one.
RDZV_CONF = "is_host=false,last_call_timeout=10,keep_alive_interval=2"


@pytest.fixture
def rendezvous():
    """The address of the example's server, which belongs to no host."""
    with begin(f"{PYTHON} {ROOT}/examples/spot/rendezvous.py 127.0.0.1 0") as server:
        try:
            yield server.stdout.readline().split()[-1]
        finally:
            server.kill()


@pytest.fixture
def storage(tmp_path):
    """The flags for all that the hosts share, and a function that gives a host's variables."""
    flags = f"--init-from-hf {REFERENCE}/tiny_gpt2 --data-path {REFERENCE}/a_text_document"
    flags += f" --vocab-file {REFERENCE}/vocab.json --merge-file {REFERENCE}/merges.txt"
    flags += f" --data-cache-path cache --save {tmp_path}/run"
    return flags, lambda home: {"TMPDIR": str(home), "XDG_CACHE_HOME": str(home)}


class Host:
    """A torchrun with one worker, whose output goes to a file in its home."""

    def __init__(self, command, home, variables):
        self._log = home / "output"
        with open(self._log, "wb") as log:
            self.agent = subprocess.Popen(
                shlex.split(command), cwd=home, env=variables, stdout=log, stderr=log
            )

    @property
    def output(self):
        return self._log.read_text()

    def workers(self):
        pid = self.agent.pid
        return [int(n) for n in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]

    def kill(self):
        if self.agent.poll() is not None:
            return
        self.agent.send_signal(signal.SIGSTOP)  # or it would see its worker die, and tell the rest
        for pid in self.workers():
            os.kill(pid, signal.SIGKILL)
        self.agent.kill()
        self.agent.wait()


@pytest.mark.parametrize(
    "torchrun",
    [
        pytest.param(f"env TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 {TORCHRUN}", id="plain"),
        pytest.param(f"{PYTHON} {ROOT}/tools/torchrun.py", id="ours"),
    ],
)
def test_rank_0s_host_is_killed_and_returns_and_the_reference_run_is_met(
    torchrun, rendezvous, storage, tmp_path
):
    shared_flags, variables_of = storage
    command = (
        f"{torchrun} --nnodes 2:3 --max-restarts 5 --local-addr 127.0.0.1 --rdzv-backend c10d "
        f"--rdzv-endpoint {rendezvous} --rdzv-id test --rdzv-conf {RDZV_CONF} "
        f"{ROOT}/pretrain_gpt.py {GPT2} {shared_flags} --save-interval {SAVE_INTERVAL} "
        "--use-distributed-optimizer --device cpu --no-compile"
    )
    holds = Holds(tmp_path)

    with contextlib.ExitStack() as cleanup:

        def boot(name):
            home = tmp_path / name
            home.mkdir()
            variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | variables_of(home)
            host = Host(command, home, variables | holds.variables)
            cleanup.callback(host.kill)
            return host

        holds.at("iteration +8.*lm loss")
        hosts = [boot(name) for name in "abc"]
        rank_0 = holds.wait()
        [lost] = [host for host in hosts if rank_0 in host.workers()]
        hosts.remove(lost)
        lost.kill()
        holds.release(rank_0)

        holds.at("iteration +12.*lm loss")
        rank_0 = holds.wait()
        [first] = [host for host in hosts if rank_0 in host.workers()]
        before_return = len(first.output)
        hosts.append(boot("returned"))  # with an empty disk
        wait_until(lambda: f"{rank_0} closing signal SIGTERM" in first.output[before_return:])
        holds.release(rank_0)
        codes = [host.agent.wait(400) for host in hosts]

    output = "".join(host.output for host in [lost, *hosts])
    assert codes == [0, 0, 0], output
    starts = {}  # by the first step: the number of ranks, and the log
    for ranks, log in re.findall(
        r"elastic job: training on (\d)(.*?)(?=elastic job|\Z)", output, re.S
    ):
        run = Run(log, "", [0], [])
        if run.losses:
            starts[min(run.losses)] = (int(ranks), run)

    # The kill repeats the steps since the last save, and the return repeats none.
    assert {step: ranks for step, (ranks, _) in starts.items()} == {1: 3, 6: 2, 13: 3}, output
    for first_step, last_step in [(1, 7), (6, 12), (13, 20)]:
        assert_follows(starts[first_step][1], "gpt2", steps=range(first_step, last_step + 1))
