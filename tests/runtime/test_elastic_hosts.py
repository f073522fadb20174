"""Three hosts, each a real torchrun with folders of its own, that share only an object store."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.launchers.holds import Holds, wait_until
from tests.ranks import GPT2, REFERENCE, ROOT, Run, assert_follows
from tests.runtime.commands import PYTHON, TORCHRUN, begin
from tests.storage.helpers import with_data_in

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

    def freeze(self):
        """Fall silent with every connection open, as a machine that loses its power does."""
        self.agent.send_signal(signal.SIGSTOP)
        for pid in self.workers():
            os.kill(pid, signal.SIGSTOP)

    def kill(self):
        if self.agent.poll() is not None:
            return
        self.freeze()  # or torchrun would see its worker die, and tell the other hosts
        for pid in self.workers():
            os.kill(pid, signal.SIGKILL)
        self.agent.kill()
        self.agent.wait()


@pytest.mark.parametrize(
    ("torchrun", "lose"),
    [
        (f"env TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 {TORCHRUN}", Host.kill),
        (f"{PYTHON} {ROOT}/tools/torchrun.py", Host.freeze),
    ],
    ids=["plain torchrun, killed", "our torchrun, silent"],
)
def test_rank_0s_host_is_lost_and_returns_and_the_reference_run_is_met(
    torchrun, lose, rendezvous, bucket, tmp_path
):
    model = bucket.upload(REFERENCE / "tiny_gpt2", "tiny_gpt2")
    flags = with_data_in(bucket, GPT2.replace("tiny_gpt2", model))
    command = (
        f"{torchrun} --nnodes 2:3 --max-restarts 5 --local-addr 127.0.0.1 --rdzv-backend c10d "
        f"--rdzv-endpoint {rendezvous} --rdzv-id test --rdzv-conf {RDZV_CONF} "
        f"{ROOT}/pretrain_gpt.py {flags} --save {bucket.url}/run --save-interval {SAVE_INTERVAL} "
        "--use-distributed-optimizer --device cpu --no-compile --distributed-timeout-minutes 4"
    )
    holds = Holds(tmp_path)

    with contextlib.ExitStack() as cleanup:

        def boot(name):
            home = tmp_path / name
            variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | bucket.environment(home)
            host = Host(command, home, variables | holds.variables | {"HELD_RANK": "0"})
            cleanup.callback(host.kill)
            return host

        holds.at("iteration +8.*lm loss")
        hosts = [boot(name) for name in "abc"]
        rank_0 = holds.wait()
        [lost] = [host for host in hosts if rank_0 in host.workers()]
        hosts.remove(lost)
        # A save's upload overlaps the next steps, which here take next to no time.
        wait_until(lambda: re.search("saved checkpoint from iteration +5 ", lost.output))
        lose(lost)
        holds.release(rank_0)

        holds.at("iteration +12.*lm loss")
        rank_0 = holds.wait()
        [first] = [host for host in hosts if rank_0 in host.workers()]
        before_return = len(first.output)
        lost.kill()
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

    # The loss of a host repeats the steps since the last save, and the return repeats none.
    assert {step: ranks for step, (ranks, _) in starts.items()} == {1: 3, 6: 2, 13: 3}, output
    for first_step, last_step in [(1, 7), (6, 12), (13, 20)]:
        assert_follows(starts[first_step][1], "gpt2", steps=range(first_step, last_step + 1))


def test_the_spot_example_ends_well_on_every_host_though_one_is_spare(rendezvous, bucket, tmp_path):
    model = bucket.upload(REFERENCE / "tiny_gpt2", "tiny_gpt2")
    flags = with_data_in(bucket, GPT2.replace("tiny_gpt2", model))
    command = f"bash {ROOT}/examples/spot/train.sh {flags} --tensor-model-parallel-size 2"
    config = tmp_path / "cpu.toml"
    config.write_text('device = "cpu"\nno-compile = true\n')
    settings = {
        "RENDEZVOUS": rendezvous,
        "STORE": bucket.url,
        "NODES": "2:3",
        "RANKS": "1",
        "CONFIG": str(config),
        "PET_LOCAL_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    with contextlib.ExitStack() as cleanup:
        hosts = []
        for home in [tmp_path / name for name in "abc"]:
            hosts.append(Host(command, home, os.environ | bucket.environment(home) | settings))
            cleanup.callback(hosts[-1].kill)
        codes = [host.agent.wait(200) for host in hosts]

    output = "".join(host.output for host in hosts)
    assert_follows(Run(output, output, codes, []), "gpt2")
    assert "which leaves 1 spare" in output
