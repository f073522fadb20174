"""Train under DLRover, which places the ranks on a Ray cluster and restarts them when one dies.

    python examples/dlrover/submit.py --nodes 2 --devices-per-node 8 [FLAGS OF pretrain_gpt.py]

With no RAY_ADDRESS and no cluster on this machine, Ray starts a local one. Give the same folder to
--save and --load, so that a restart resumes. Every node needs the package and this working folder.
"""

import argparse
import os
import sys
from pathlib import Path

import pretrain_gpt
from megatron_lite.api import UserError


def work() -> None:
    """Train as one rank. DLRover calls this on a thread, once it has made the process group."""
    from dlrover.python.unified.api.runtime.worker import current_worker

    folder, *flags = current_worker().job_info.user_config
    os.chdir(folder)  # Ray's own working folder is a temporary copy
    pretrain_gpt.main(flags)


def submit(job: argparse.Namespace, flags: list[str]) -> None:
    """Have DLRover run `work` with these training flags on every rank, and wait for its end."""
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
    with ray.init(runtime_env={"working_dir": str(Path(__file__).parent)}):
        builder = DLJobBuilder().config([os.getcwd(), *flags]).device_type(job.device_type)
        builder = builder.node_num(job.nodes).device_per_node(job.devices_per_node)
        role = builder.train("submit.work").nnodes(job.nodes).nproc_per_node(job.devices_per_node)
        status = role.end().build().submit(job.job_name)
    if status:
        raise UserError(f"the job failed with status {status}; the workers' output says why")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--nodes", type=int, default=1, help="nodes to train on")
    parser.add_argument("--devices-per-node", type=int, default=1, help="ranks on each node")
    parser.add_argument(
        "--device-type", choices=["GPU", "CPU"], default="GPU", help="what each rank trains on"
    )
    parser.add_argument("--job-name", default="megatron-lite", help="the job's name in Ray")
    job, flags = parser.parse_known_args()
    if job.nodes < 1 or job.devices_per_node < 1:
        raise UserError("--nodes and --devices-per-node must be at least 1")
    flags += ["--device", "cuda" if job.device_type == "GPU" else "cpu"]

    # Check the flags here: DLRover would answer a wrong one by restarting the job again and again.
    world_size = job.nodes * job.devices_per_node
    pretrain_gpt.main([*flags, "--dry-run", "--world-size", str(world_size)])
    submit(job, flags)


if __name__ == "__main__":
    try:
        main()
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
