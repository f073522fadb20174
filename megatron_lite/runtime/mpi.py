"""Broadcasting rank 0's address through MPI's launcher, since mpirun sets no MASTER_ADDR.

It needs no mpi4py, which reports rank 0 of 1 on every rank if it was built for another MPI.
"""

import contextlib
import ctypes
import os
import socket
import sys
from collections.abc import Iterator, Mapping
from typing import TextIO

from megatron_lite.runtime.launchers import MPICH, OPEN_MPI, PMI_PORT

GREETING_SECONDS = 30.0  # for mpirun's port to answer
ADDRESS_BYTES = 512


def can_broadcast(launcher: str) -> bool:
    """Whether the launcher of this name offers this process a way to reach the other ranks."""
    if launcher in (MPICH.name, PMI_PORT.name):
        return "PMI_FD" in os.environ or "PMI_PORT" in os.environ
    return launcher == OPEN_MPI.name


def broadcast(launcher: str, address: str) -> str:
    """Return rank 0's `address` on every rank. The others pass "". It works once in a process."""
    if launcher == OPEN_MPI.name:
        return _broadcast_with_open_mpi(address)
    return _broadcast_with_pmi(address)


def world_size_from_pmi_port(variables: Mapping[str, str]) -> int | None:
    """Ask the mpirun at PMI_PORT how many ranks it has started. None if it does not tell."""
    try:
        with _connect_to_pmi(variables) as pmi:
            return pmi.world_size
    except (OSError, KeyError, ValueError):
        return None


class _PmiClient:
    """A client of the Process Management Interface (PMI), which MPICH's and Intel's mpirun serve.

    Each request and each reply is one line of key=value words.
    """

    def __init__(self, connection: socket.socket, replies: TextIO) -> None:
        self._connection = connection
        self._replies = replies
        self.world_size: int | None = None  # only `greet` learns it

    def ask(self, command: str) -> dict[str, str]:
        """Send one command, and return the fields of its reply."""
        self._connection.sendall(f"cmd={command}\n".encode())
        return self._read_reply()

    def greet(self, pmi_id: str) -> None:
        """Introduce this rank to mpirun, as a connection to its port must begin."""
        self.ask(f"initack pmiid={pmi_id}")
        fields: dict[str, str] = {}
        for _ in range(3):  # the world size, the rank and a debug level
            fields |= self._read_reply()
        self.world_size = int(fields["size"])

    def _read_reply(self) -> dict[str, str]:
        fields = {}
        for word in self._replies.readline().split():
            key, _, value = word.partition("=")
            fields[key] = value
        return fields


@contextlib.contextmanager
def _connect_to_pmi(variables: Mapping[str, str]) -> Iterator[_PmiClient]:
    """Open a PMI session with mpirun, over the socket that it handed down, or else at its port."""
    has_socket = "PMI_FD" in variables
    if has_socket:
        connection = socket.socket(fileno=os.dup(int(variables["PMI_FD"])))
    else:
        host, _, port = variables["PMI_PORT"].rpartition(":")
        connection = socket.create_connection((host, int(port)), GREETING_SECONDS)
    with connection, connection.makefile() as replies:
        pmi = _PmiClient(connection, replies)
        if not has_socket:
            pmi.greet(variables["PMI_ID"])
            connection.settimeout(None)  # the other ranks may be slow to start
        yield pmi
        pmi.ask("finalize")  # or mpirun takes the closed socket for a crash


def _broadcast_with_pmi(address: str) -> str:
    """Pass rank 0's address to all ranks through PMI's key-value store."""
    with _connect_to_pmi(os.environ) as pmi:
        pmi.ask("init pmi_version=1 pmi_subversion=1")
        store_name = pmi.ask("get_my_kvsname")["kvsname"]
        key = f"kvsname={store_name} key=megatron_lite"
        if address:
            pmi.ask(f"put {key} value={address}")
        pmi.ask("barrier_in")
        return pmi.ask(f"get {key}")["value"]


def _broadcast_with_open_mpi(address: str) -> str:
    """Pass rank 0's address to all ranks with MPI_Bcast, since Open MPI does not serve PMI."""
    library = "libmpi.40.dylib" if sys.platform == "darwin" else "libmpi.so.40"
    mpi = ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    buffer = ctypes.create_string_buffer(ADDRESS_BYTES)
    buffer.value = address.encode()
    if os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") == os.environ["OMPI_COMM_WORLD_SIZE"]:
        # Shared memory will do on one node. The TCP transport would listen on every interface.
        os.environ.setdefault("OMPI_MCA_btl", "self,vader")
    mpi.MPI_Init(None, None)
    mpi.MPI_Bcast(buffer, len(buffer), mpi.ompi_mpi_byte, 0, mpi.ompi_mpi_comm_world)
    mpi.MPI_Finalize()
    return buffer.value.decode()
