"""The key-value store through which a job's ranks first meet."""

import os
import time
import uuid
from datetime import timedelta
from typing import Any

from megatron_lite.launch.job import Job
from megatron_lite.messages import UserError

POLL_SECONDS = 0.02


def meet(job: Job, timeout: timedelta) -> Any:
    """Wait for every rank, and return a store that holds nothing of any earlier attempt."""
    import torch.distributed as dist  # late, so that a wrong flag is answered at once

    store = _connect(job, timeout)
    # torchrun keeps its store across restarts, and its nodes count those differently. So each rank
    # signs in under a new name, and takes the session in which rank 0 has seen that name.
    name, session = f"{job.rank}:{uuid.uuid4().hex}", uuid.uuid4().hex
    store.append("megatron_lite/names", f"{name} ")
    deadline = time.monotonic() + timeout.total_seconds()
    while time.monotonic() < deadline:
        if job.rank == 0:
            store.set(
                "megatron_lite/welcome", f"{session} ".encode() + store.get("megatron_lite/names")
            )
        if store.check(["megatron_lite/welcome"]):
            session, *names = store.get("megatron_lite/welcome").decode().split()
            if name in names:
                ours = dist.PrefixStore(f"megatron_lite/{session}", store)
                if ours.compare_set(f"rank {job.rank}", "", name).decode() != name:
                    raise UserError(
                        f"two processes were started as rank {job.rank}; check the launcher"
                    )
                if ours.check([f"rank {rank}" for rank in range(job.world_size)]):
                    return ours
        time.sleep(POLL_SECONDS)
    raise UserError(
        f"not all {job.world_size} ranks started within {timeout.total_seconds():g} seconds; "
        "check the launcher, or raise --distributed-timeout-minutes"
    )


def _connect(job: Job, timeout: timedelta) -> Any:
    import torch.distributed as dist

    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT", "")
    if not host or not port.isdecimal():
        raise UserError(f"a job of {job.world_size} ranks needs MASTER_ADDR and MASTER_PORT")
    serves = job.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        return dist.TCPStore(
            host, int(port), is_master=serves, timeout=timeout, wait_for_workers=False
        )
    except dist.DistError as error:
        action = "listen at" if serves else "reach rank 0 at"
        cause = str(error).splitlines()[0]
        raise UserError(
            f"cannot {action} {host}:{port}: {cause}; check MASTER_ADDR and MASTER_PORT"
        ) from None
