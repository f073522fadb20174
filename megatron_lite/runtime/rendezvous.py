"""The key-value store through which a job's ranks first meet. No wait here is without an end."""

import contextlib
import functools
import json
import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Callable
from concurrent import futures
from dataclasses import replace
from datetime import timedelta
from typing import Any

from megatron_lite.messages import LostRank, UserError, listed
from megatron_lite.runtime import loopback
from megatron_lite.runtime.job import LAUNCHERS, Job
from megatron_lite.runtime.mpi import BROADCASTS

WAITS_FOR_RANKS = True  # for the supervisor, which tells a rank that waits from one that hangs
ANSWER_SECONDS = 60.0  # for a store whose port is open
PATIENCE = 20  # times the timeout, for a live rank that reads data or checkpoints
STORE_IS_GONE = RuntimeError, futures.TimeoutError
TIMED_OUT = "a rank did not answer within --distributed-timeout-minutes"
ADVICE = "check the launcher, MASTER_ADDR and MASTER_PORT, or raise --distributed-timeout-minutes"

# By port. They last as long as the process, so that the ranks of its next run find them too.
_servers: dict[int, Any] = {}


def within(seconds: float, call: Callable[[], Any]) -> Any:
    """`call()`, or a TimeoutError: torch waits for ever on a store whose server is frozen."""
    outcome: futures.Future[Any] = futures.Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome.result(seconds)


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    started = time.monotonic()
    while not condition():
        if (waited := time.monotonic() - started) > seconds:
            return False
        time.sleep(min(0.01 + waited / 20, 0.5))  # a thousand ranks may be asking one server
    return True


class Member:
    """This process as one rank of its job. Its `store` holds nothing of an earlier attempt."""

    def __init__(self) -> None:
        self.job, self.hosts = Job(), [socket.gethostname()]
        self.store: Any = None
        self.timeout = 0.0  # in seconds, once it has tried to meet the others
        self.knows_cause = False  # of a failure, which some rank has then reported

    def meet(self, seconds: float) -> None:
        """Wait for every rank."""
        import torch.distributed as dist  # late, so that a wrong flag is answered at once

        job, name = self.job, uuid.uuid4().hex
        keys = [f"rank {rank}" for rank in range(job.world_size)]
        self.timeout, self.hosts = seconds, ["its host"] * job.world_size

        def all_have_come() -> bool:
            # torchrun keeps its store across restarts, and its nodes count those differently. So a
            # rank signs in under a new name, and takes the session in which rank 0 has seen that.
            if job.rank == 0:
                root.set("welcome", f"{name} {job.world_size} {root.get('names').decode()}")
            welcome = "" if self.store else root.compare_set("welcome", "", "none").decode()
            if name in welcome:
                session, size, _ = welcome.split(maxsplit=2)
                self.store = dist.PrefixStore(session, root)
                holder = self.store.compare_set(keys[job.rank], "", name).decode()
                if holder != name or int(size) != job.world_size:
                    raise UserError(
                        f"rank {job.rank} of {job.world_size} was started twice, or does not fit "
                        f"rank 0's world size of {size}; check the launcher"
                    )
            return bool(self.store and (self.store.check(keys) or self.store.check(["cause"])))

        world: Any = dist.group.WORLD
        store = world.get_group_store() if world else _connect(job, seconds)
        root: Any = dist.PrefixStore("megatron_lite", store)
        missing = ["rank 0"]
        with contextlib.suppress(*STORE_IS_GONE):
            root.append("names", f"{name} ")
            within(seconds + ANSWER_SECONDS, lambda: wait_until(all_have_come, seconds))
            if self.store and self.store.check(keys):
                missing = []
            elif self.store:
                self.knows_cause = self.store.check(["cause"])
                missing = [key for key in keys if not self.store.check([key])]
        if missing:
            raise UserError(f"{listed(missing)} did not join in time; {ADVICE}")
        self.hosts = self.share("host", socket.gethostname())
        self.job = replace(job, local_size=self.hosts.count(socket.gethostname()))

    @property
    def is_on_one_node(self) -> bool:
        """Known once the ranks have met. Nodes may bear one name, so the launcher has a say."""
        return len(set(self.hosts)) == 1 and self.job.is_on_one_node is not False

    def share(self, topic: str, value: Any) -> list[Any]:
        """Every rank's JSON value, before there are groups to carry it."""
        if not self.store:
            return [value]
        keys = [f"{topic} {rank}" for rank in range(self.job.world_size)]
        self.store.set(keys[self.job.rank], json.dumps(value))
        wait_until(lambda: self.store.check(keys) or self.store.check(["cause"]), self.timeout)
        if not self.store.check(keys):
            raise LostRank(TIMED_OUT)
        return [json.loads(text) for text in self.store.multi_get(keys)]


def _meets_on_loopback(job: Job) -> bool:
    """Whether the job is known to be on one node before its ranks have met."""
    if job.is_on_one_node is None:
        return loopback.is_loopback(os.environ.get("MASTER_ADDR", ""))
    return job.is_on_one_node


def _address_of_rank_0(job: Job, seconds: float) -> tuple[str, int]:
    host, port = os.environ.get("MASTER_ADDR", ""), os.environ.get("MASTER_PORT", "")
    if port and not (port.isdecimal() and 0 < int(port) < 2**16):
        raise UserError(f"MASTER_PORT is {port!r}; it must be from 1 to 65535")
    can_ask = job.launcher == "openmpi" or "PMI_FD" in os.environ or "PMI_PORT" in os.environ
    if job.launcher == "srun":  # the step's first node, and a port that differs between steps
        nodes = re.sub(r"\[(\d+).*?\]", r"\1", os.environ.get("SLURM_STEP_NODELIST", ""))
        step = int(os.environ.get("SLURM_JOB_ID", 0)) * 97 + int(os.environ["SLURM_STEP_ID"])
        host, port = host or nodes.split(",")[0], port or str(20_000 + step % 9_000)
    elif job.launcher in BROADCASTS and can_ask and not (host and port):
        mine = ""
        if job.rank == 0:
            mine = f"{host or socket.gethostname()},{_serve(job, int(port or 0)).port}"
        try:
            host, port = within(seconds, lambda: BROADCASTS[job.launcher](mine)).split(",")
        except (OSError, KeyError, ValueError, futures.TimeoutError) as error:
            raise UserError(f"MPI failed, {error!r}; set MASTER_ADDR and MASTER_PORT") from None
        os.environ.update(MASTER_ADDR=host, MASTER_PORT=port)  # mpirun can be asked only once
    if not host or not port:
        raise UserError(
            f"{LAUNCHERS[job.launcher][0]} makes this one of {job.world_size} ranks, which need "
            "rank 0's host in MASTER_ADDR, and a MASTER_PORT"
        )
    return host, int(port)


def _connect(job: Job, seconds: float) -> Any:
    import torch.distributed as dist

    if _meets_on_loopback(job):
        # In the environment, since a process group that the caller makes later shares our server.
        os.environ["MASTER_ADDR"] = loopback.ADDRESS
    host, port = _address_of_rank_0(job, seconds)
    serves = job.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    if serves:
        _serve(job, port)
    address = loopback.ADDRESS if serves or host == socket.gethostname() else host, port

    def is_open() -> bool:  # torch would retry too, but with a page of C++ frames each time
        with contextlib.suppress(OSError), socket.create_connection(address, min(seconds, 5)):
            return True
        return False

    with contextlib.suppress(*STORE_IS_GONE):
        if wait_until(is_open, seconds):
            wait = timedelta(seconds=seconds * PATIENCE)  # NCCL waits here for a group's first call
            connect = functools.partial(dist.TCPStore, *address, timeout=wait)
            return within(min(seconds, ANSWER_SECONDS), connect)
    raise UserError(f"rank 0 does not answer at {host}:{port}; {ADVICE}")


def _serve(job: Job, port: int) -> Any:
    """The server of the job's store, on rank 0. Port 0 is any free one."""
    from torch.distributed import DistError, TCPStore

    if port in _servers:
        return _servers[port]
    try:
        if _meets_on_loopback(job):
            server = loopback.serve_store(port)
        else:  # on every interface, whatever the address
            server = TCPStore(
                loopback.ADDRESS, port, is_master=True, wait_for_workers=False, multi_tenant=True
            )
    except (DistError, OSError):
        raise UserError(f"port {port} is taken on rank 0's host; set another MASTER_PORT") from None
    _servers[server.port] = server
    return server
