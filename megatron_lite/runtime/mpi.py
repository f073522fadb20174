"""Broadcasting rank 0's address (the others pass "") through mpirun, which itself gives none."""

import contextlib
import ctypes
import os
import socket
import sys
from collections.abc import Callable, Iterator, Mapping

GREETING_SECONDS = 30.0


@contextlib.contextmanager
def _pmi(variables: Mapping[str, str]) -> Iterator[tuple[Callable[[str], dict[str, str]], int]]:
    """MPICH and Intel MPI hand each rank a socket that speaks PMI a line at a time, or a port.
    This yields a way to ask, and the world size if the port has told it."""
    is_port = "PMI_FD" not in variables
    if is_port:
        host, _, port = variables["PMI_PORT"].rpartition(":")
        pmi = socket.create_connection((host, int(port)), GREETING_SECONDS)
    else:
        pmi = socket.socket(fileno=os.dup(int(variables["PMI_FD"])))
    with pmi, pmi.makefile() as lines:

        def read() -> dict[str, str]:
            return dict(word.partition("=")[::2] for word in lines.readline().split())

        def ask(command: str) -> dict[str, str]:
            pmi.sendall(f"cmd={command}\n".encode())
            return read()

        size = 0
        if is_port:
            ask(f"initack pmiid={variables['PMI_ID']}")
            size = int((read() | read() | read())["size"])  # with the rank and a debug level
            pmi.settimeout(None)  # the other ranks may be slow to start
        yield ask, size
        ask("finalize")  # or mpirun takes the closed socket for a crash


def size_from_pmi_port(variables: Mapping[str, str]) -> int | None:
    with contextlib.suppress(OSError, KeyError, ValueError), _pmi(variables) as (_, size):
        return size
    return None


def through_pmi(address: str) -> str:
    with _pmi(os.environ) as (ask, _):
        ask("init pmi_version=1 pmi_subversion=1")
        key = f"kvsname={ask('get_my_kvsname')['kvsname']} key=megatron_lite"
        if address:
            ask(f"put {key} value={address}")
        ask("barrier_in")
        return ask(f"get {key}")["value"]


def through_open_mpi(address: str) -> str:
    """Open MPI has no such protocol, so its own library makes one broadcast."""
    name = "libmpi.40.dylib" if sys.platform == "darwin" else "libmpi.so.40"
    mpi, text = ctypes.CDLL(name, ctypes.RTLD_GLOBAL), ctypes.create_string_buffer(512)
    text.value = address.encode()
    if os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") == os.environ["OMPI_COMM_WORLD_SIZE"]:
        # Shared memory will do on one node. Its TCP transport would listen on every interface.
        os.environ.setdefault("OMPI_MCA_btl", "self,vader")
    mpi.MPI_Init(None, None)
    mpi.MPI_Bcast(text, len(text), mpi.ompi_mpi_byte, 0, mpi.ompi_mpi_comm_world)
    mpi.MPI_Finalize()
    return text.value.decode()


BROADCASTS = {"mpich": through_pmi, "pmi-port": through_pmi, "openmpi": through_open_mpi}
