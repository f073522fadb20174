"""Run torchrun, keeping a one-node job on loopback and leaving time for a save after a signal.

It takes --nproc-per-node, --max-restarts, and the other options that `torchrun --help` lists.
With --nnodes 1, which is the default, the ranks meet on a free port of 127.0.0.1. With more nodes,
they meet as under torchrun. With --nnodes MIN:MAX, nodes may leave and join.
"""

import argparse
import os
import sys
from collections.abc import Callable, Sequence

from megatron_lite.messages import UserError
from megatron_lite.runtime import elastic, loopback
from megatron_lite.tools.command import command

_USAGE = "%(prog)s [OPTIONS OF torchrun] pretrain_gpt.py [FLAGS]"
_SHUTDOWN_SECONDS = 600  # torchrun's own 30 would kill the ranks in the middle of a large save


@command
def main(argv: Sequence[str]) -> None:
    # Only the first word can ask for this help, since a later --help may be the script's.
    help_parser = argparse.ArgumentParser(usage=_USAGE, description=__doc__)
    help_parser.parse_known_args(argv[:1])

    # Where no name server answers, torch's C++ log would warn of each connection to the store.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")

    # Imported only now, so that --help does not wait for torch.
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(_SHUTDOWN_SECONDS))
    options = torchrun.parse_args(list(argv))
    if elastic.most_nodes(options.nnodes, options.rdzv_backend):
        os.environ.setdefault(elastic.FRESH_STORE_VARIABLE, "1")
    # For the workers, on a system that does not show them this command line.
    os.environ[elastic.NNODES_VARIABLE] = options.nnodes
    os.environ[elastic.BACKEND_VARIABLE] = options.rdzv_backend
    try:
        if options.nnodes in ("1", "1:1"):
            _run_on_loopback(torchrun.run, options)
        else:
            torchrun.run(options)
    except ChildFailedError:
        sys.exit(1)  # a rank has printed the cause, and torchrun has logged which rank ended first
    except SignalException as stop:
        sys.exit(128 + stop.sigval)  # as a shell reports a process that the signal killed
    except ValueError as error:  # as torchrun refuses an option's value
        raise UserError(f"torchrun: {error}; see torchrun --help") from None


def _run_on_loopback(
    run_torchrun: Callable[[argparse.Namespace], None], options: argparse.Namespace
) -> None:
    """Run torchrun with a rendezvous store that listens only on loopback.

    torchrun has no option for that. But its static rendezvous shares a server that this process
    already has on the endpoint's port.
    """
    if options.node_rank or options.rdzv_endpoint:
        raise UserError(
            "--node-rank and --rdzv-endpoint are for a job on several nodes, but with --nnodes 1 "
            "each node would train alone; give --nnodes the number of nodes, or leave them out"
        )
    store = loopback.serve_store()
    options.standalone = False
    options.rdzv_backend = "static"
    options.rdzv_endpoint = f"{loopback.ADDRESS}:{store.port}"
    with loopback.backends_on_loopback():  # also for a program that makes its own process group
        run_torchrun(options)
