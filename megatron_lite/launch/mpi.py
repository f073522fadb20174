"""Broadcasting rank 0's address (the others pass "") through mpirun, which itself gives none."""

import ctypes
import os
import socket
import sys


def through_pmi(address: str) -> str:
    """MPICH and Intel MPI hand each rank a socket that speaks PMI, a line at a time."""
    with socket.socket(fileno=os.dup(int(os.environ["PMI_FD"]))) as pmi, pmi.makefile() as lines:

        def ask(command: str) -> dict[str, str]:
            pmi.sendall(f"cmd={command}\n".encode())
            return dict(word.partition("=")[::2] for word in lines.readline().split())

        ask("init pmi_version=1 pmi_subversion=1")
        key = f"kvsname={ask('get_my_kvsname')['kvsname']} key=megatron_lite"
        if address:
            ask(f"put {key} value={address}")
        ask("barrier_in")
        address = ask(f"get {key}")["value"]
        ask("finalize")
    return address


def through_open_mpi(address: str) -> str:
    """Open MPI has no such protocol, so its own library makes one broadcast."""
    name = "libmpi.40.dylib" if sys.platform == "darwin" else "libmpi.so.40"
    mpi, text = ctypes.CDLL(name, ctypes.RTLD_GLOBAL), ctypes.create_string_buffer(512)
    text.value = address.encode()
    mpi.MPI_Init(None, None)
    mpi.MPI_Bcast(text, len(text), mpi.ompi_mpi_byte, 0, mpi.ompi_mpi_comm_world)
    mpi.MPI_Finalize()
    return text.value.decode()


BROADCASTS = {"mpich": through_pmi, "openmpi": through_open_mpi}
