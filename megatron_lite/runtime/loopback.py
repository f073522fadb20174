"""Keeping the sockets of a single-node job on the loopback interface, and so off the network.

Neither torch's store, nor gloo, nor NCCL asks who connects. On loopback, only this machine can.
"""

import contextlib
import os
import socket
import sys
from collections.abc import Iterator
from ipaddress import ip_address
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed import TCPStore

ADDRESS = "127.0.0.1"
INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


def is_loopback(host: str) -> bool:
    """Whether `host` is a loopback address, or the name "localhost".

    A name is not looked up: a node's own name often resolves to loopback on that node alone.
    """
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def serve_store(port: int = 0) -> "TCPStore":
    """Start a TCPStore's server on loopback. Port 0 is any free one.

    Whoever else in this process serves a multi-tenant store on its port shares this server.
    """
    from torch.distributed import TCPStore  # here, so that --help does not wait for torch

    # torch listens on every interface whatever host it is given, unless it is handed a socket.
    listener = socket.create_server((ADDRESS, port))
    return TCPStore(
        ADDRESS,
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )


@contextlib.contextmanager
def backends_on_loopback() -> Iterator[None]:
    """Make gloo and NCCL listen on loopback in this context, unless the user names an interface."""
    unset = [name for name in INTERFACE_VARIABLES if not os.environ.get(name)]
    for name in unset:
        os.environ[name] = INTERFACE
    try:
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)
