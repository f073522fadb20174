"""Finding, serving and connecting to the job's TCPStore, the key-value store on rank 0's host.

torch is imported inside the functions, so that --help and a wrong flag do not wait for it.
"""

import contextlib
import os
import socket
from concurrent import futures
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from megatron_lite.messages import UserError
from megatron_lite.runtime import loopback, mpi, slurm
from megatron_lite.runtime.job import Job
from megatron_lite.runtime.launchers import LAUNCHERS, SRUN
from megatron_lite.runtime.waiting import call_with_timeout, wait_until

if TYPE_CHECKING:
    from torch.distributed import TCPStore

WAITS_FOR_RANKS = True  # see roll_call.py

ANSWER_SECONDS = 60.0  # for a store to answer, once its port is open
ADVICE = "check the launcher, MASTER_ADDR and MASTER_PORT, or raise --distributed-timeout-minutes"
# What a call on a store raises when its server is dead, and when it is frozen.
STORE_ERRORS = (RuntimeError, futures.TimeoutError)

# The servers that this process runs, by port. They are global because they must last as long as
# the process: if it trains again, the other ranks come back to the same port.
_servers: dict[int, "TCPStore"] = {}


class Address(NamedTuple):
    """The host and port of a store's server."""

    host: str
    port: int


def connect_to_store(job: Job, seconds: float, store_timeout: timedelta) -> "TCPStore":
    """Return a client of the job's store, within `seconds`. Rank 0 first starts the server.

    `store_timeout` is how long the client's own calls will wait for a key.
    """
    from torch.distributed import TCPStore

    if _meets_on_loopback(job):
        # In the environment, since a process group that the caller makes later shares our server.
        os.environ["MASTER_ADDR"] = loopback.ADDRESS
    master = master_address(job, seconds)

    is_served_by_torchrun = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    serves = job.rank == 0 and not is_served_by_torchrun
    if serves:
        _serve(job, master.port)
    address = master
    if serves or master.host == socket.gethostname():
        address = Address(loopback.ADDRESS, master.port)

    # torch would retry a closed port too, but prints a page of C++ frames each time.
    if wait_until(lambda: _is_open(address, min(seconds, 5)), seconds):
        connect = partial(TCPStore, address.host, address.port, timeout=store_timeout)
        with contextlib.suppress(*STORE_ERRORS):
            return call_with_timeout(min(seconds, ANSWER_SECONDS), connect)
    raise UserError(f"rank 0 does not answer at {master.host}:{master.port}; {ADVICE}")


def master_address(job: Job, seconds: float) -> Address:
    """Where the job's store is: MASTER_ADDR and MASTER_PORT, or else what the launcher can tell."""
    host = os.environ.get("MASTER_ADDR", "")
    port = os.environ.get("MASTER_PORT", "")
    if port and not (port.isdecimal() and 0 < int(port) < 2**16):
        raise UserError(f"MASTER_PORT is {port!r}; it must be from 1 to 65535")

    if job.launcher == SRUN.name:
        host = host or slurm.first_node(os.environ)
        port = port or str(slurm.port_of_step(os.environ))
    elif mpi.can_broadcast(job.launcher) and not (host and port):
        proposal = Address(host or socket.gethostname(), int(port or 0))
        return _broadcast_address(job, proposal, seconds)

    if not host or not port:
        raise UserError(
            f"{LAUNCHERS[job.launcher].rank} makes this one of {job.world_size} ranks, which need "
            "rank 0's host in MASTER_ADDR, and a MASTER_PORT"
        )
    return Address(host, int(port))


def _broadcast_address(job: Job, proposal: Address, seconds: float) -> Address:
    """Start the server at rank 0's `proposal`, and tell all ranks its address through MPI."""
    sent = ""
    if job.rank == 0:
        server = _serve(job, proposal.port)
        sent = f"{proposal.host},{server.port}"
    try:
        received = call_with_timeout(seconds, lambda: mpi.broadcast(job.launcher, sent))
        host, port = received.split(",")
        address = Address(host, int(port))
    except (OSError, KeyError, ValueError, futures.TimeoutError) as error:
        raise UserError(f"MPI failed, {error!r}; set MASTER_ADDR and MASTER_PORT") from None
    os.environ.update(MASTER_ADDR=host, MASTER_PORT=port)  # mpirun can be asked only once
    return address


def _meets_on_loopback(job: Job) -> bool:
    """Whether the job is known to be on one node before its ranks have met."""
    if job.is_on_one_node is None:
        return loopback.is_loopback(os.environ.get("MASTER_ADDR", ""))
    return job.is_on_one_node


def _is_open(address: Address, seconds: float) -> bool:
    """Whether something accepts TCP connections at this address."""
    try:
        socket.create_connection(address, seconds).close()
    except OSError:
        return False
    return True


def _serve(job: Job, port: int) -> "TCPStore":
    """Start the store's server, unless this process runs it already. Port 0 is any free one."""
    from torch.distributed import DistError, TCPStore

    if port in _servers:
        return _servers[port]
    try:
        if _meets_on_loopback(job):
            server = loopback.serve_store(port)
        else:  # torch listens on every interface, whatever address it is given
            server = TCPStore(
                loopback.ADDRESS, port, is_master=True, wait_for_workers=False, multi_tenant=True
            )
    except (DistError, OSError):
        raise UserError(f"port {port} is taken on rank 0's host; set another MASTER_PORT") from None
    _servers[server.port] = server
    return server
