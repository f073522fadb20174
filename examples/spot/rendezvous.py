"""Serve torchrun's rendezvous from a small machine that stays, so that any training node may leave.

    python examples/spot/rendezvous.py 10.0.0.5 29400

Whoever can reach this port can run code on the job's nodes, since torchrun reads pickles from it.
So give an address of a private network.
"""

import argparse
import signal
import socket

from torch.distributed import TCPStore


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address", help="the IPv4 address to listen on")
    parser.add_argument("port", type=int, help="the port to listen on; 0 is any free one")
    options = parser.parse_args()

    # torch listens on every interface, unless it is handed a socket.
    try:
        listener = socket.create_server((options.address, options.port))
    except (OSError, OverflowError) as error:
        parser.error(f"cannot listen on {options.address}:{options.port}: {error}")
    address, port = listener.getsockname()
    store = TCPStore(
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    print(f"serving the rendezvous at {address}:{store.port}", flush=True)
    signal.pause()


if __name__ == "__main__":
    main()
