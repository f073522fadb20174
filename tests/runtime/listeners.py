"""A program for any launcher: the ranks join, and the first prints where each of them listens."""

import json
import os
from collections import Counter

from megatron_lite.api import parallel_groups
from tests.runtime.sockets import listening_addresses


def report():
    inherited = Counter(listening_addresses())  # MPICH's mpirun leaves its own open in each rank
    with parallel_groups(device="cpu") as groups:
        opened = Counter(listening_addresses()) - inherited
        own = {"rank": list(opened), "nccl": os.environ.get("NCCL_SOCKET_IFNAME")}
        if "TORCHELASTIC_RUN_ID" in os.environ:
            own["torchrun"] = listening_addresses(os.getppid())
        return groups.host.gather_object(own)


if __name__ == "__main__":
    reports = report()
    if reports:
        print(json.dumps(reports))
