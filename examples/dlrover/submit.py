"""Train under DLRover, which places the ranks on a Ray cluster and restarts them when one dies.

    python examples/dlrover/submit.py --nodes 2 --devices-per-node 8 [FLAGS OF pretrain_gpt.py]

With no RAY_ADDRESS and no cluster on this machine, Ray starts a local one. Give the same folder to
--save and --load, so that a restart resumes. Every node needs the package and this working folder.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import pretrain_gpt
from megatron_lite.messages import UserError
from megatron_lite.tools.command import command
from megatron_lite.training.settings import read_settings


def work() -> None:
    """Each worker calls this, on a thread, once DLRover has made the process group."""
    from dlrover.python.unified.api.runtime.worker import current_worker

    folder, *flags = current_worker().job_info.user_config
    os.chdir(folder)  # Ray's own working folder is a temporary copy
    pretrain_gpt.main(flags)


@command
def submit(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--devices-per-node", type=int, default=1, help="ranks on each node")
    parser.add_argument("--device-type", choices=["GPU", "CPU"], default="GPU")
    parser.add_argument("--job-name", default="megatron-lite")
    job, flags = parser.parse_known_args(argv)
    if min(job.nodes, job.devices_per_node) < 1:
        raise UserError("--nodes and --devices-per-node must be at least 1")
    flags += ["--device", "cuda" if job.device_type == "GPU" else "cpu"]
    # DLRover would answer a wrong flag by restarting the job, again and again.
    read_settings(flags, job.nodes * job.devices_per_node)
    try:
        import ray
        from dlrover.python.unified.api.builder import DLJobBuilder
    except ImportError:
        raise UserError("this needs DLRover and Ray: pip install 'megatron_lite[ray]'") from None

    # The master only coordinates, and would otherwise reserve two cores.
    os.environ.setdefault("DLROVER_UNIFIED_MASTER_CPU", "0")
    # A cluster that Ray starts for this job sends no usage report unless the user asks for one.
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    # Left to itself, DLRover uploads the working folder, with any data and checkpoints in it.
    cluster = ray.init(runtime_env={"working_dir": str(Path(__file__).parent)})
    with cluster:
        builder = DLJobBuilder().config([os.getcwd(), *flags]).device_type(job.device_type)
        builder = builder.node_num(job.nodes).device_per_node(job.devices_per_node)
        role = builder.train("submit.work").nnodes(job.nodes).nproc_per_node(job.devices_per_node)
        if status := role.end().build().submit(job.job_name):
            raise UserError(f"the job failed with status {status}; the workers' output says why")


if __name__ == "__main__":
    sys.exit(submit())
