"""Keeping a job on one node off the network.

Neither torch's store, nor gloo, nor NCCL asks who connects. On loopback, only this machine can.
"""

import contextlib
import os
import socket
import sys
from collections.abc import Iterator
from ipaddress import ip_address
from typing import Any

ADDRESS = "127.0.0.1"
INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


def is_loopback(host: str) -> bool:
    """Whether `host` is loopback as it is written.

    It is not looked up, since a node's own name often resolves to loopback on that node alone.
    """
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def serve_store(port: int = 0) -> Any:
    """Start a TCPStore's server on loopback. Port 0 is any free one.

    Whoever else in this process serves a multi-tenant store on its port shares this server.
    """
    from torch.distributed import TCPStore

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
    """Within this, gloo and NCCL listen on loopback, unless the user has named an interface."""
    unset = [name for name in INTERFACE_VARIABLES if not os.environ.get(name)]
    for name in unset:
        os.environ[name] = INTERFACE
    try:
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)
