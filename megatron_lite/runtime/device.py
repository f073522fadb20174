"""Which GPU, or which share of the cores, this rank gets."""

import os
import socket
from pathlib import Path

import torch

from megatron_lite.arguments.flags.parallel import ParallelConfig
from megatron_lite.messages import UserError, log
from megatron_lite.runtime import allocator
from megatron_lite.runtime.supervisor import Supervisor


def choose_device(config: ParallelConfig, supervisor: Supervisor) -> tuple[torch.device, str]:
    gpus = torch.cuda.device_count() if config.device != "cpu" and torch.cuda.is_available() else 0
    if not gpus:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        has_gpus = not hidden and any(Path("/dev").glob("nvidia[0-9]*"))
        if config.device == "cuda" or (config.device == "auto" and has_gpus):
            raise UserError(
                f"torch {torch.__version__} cannot use a GPU here; install a build for CUDA that "
                "matches the driver, or give --device cpu"
            )
        if config.distributed_backend == "nccl":
            log.warning("--distributed-backend nccl needs GPUs, so this run uses gloo on the CPU")
        _share_cores(supervisor)
        return torch.device("cpu"), "gloo"
    job = supervisor.job
    is_chosen = job.launcher == "caller" and torch.cuda.is_initialized()
    counted = supervisor.hosts[: job.rank].count(socket.gethostname())
    local_rank = counted if job.local_rank is None else job.local_rank
    index = torch.cuda.current_device() if is_chosen else local_rank % gpus
    # By identity and not by count, since each task may see a different GPU as its only one.
    sharers = _sharers(supervisor, str(torch.cuda.get_device_properties(index).uuid))
    if len(sharers) > 1 and config.distributed_backend != "gloo":
        raise UserError(
            f"ranks {sharers[0]} and {sharers[1]} would share a GPU: {socket.gethostname()} has "
            f"{job.local_size} ranks, which see {gpus} GPU(s); give each rank its own, or let them "
            "share with --distributed-backend gloo"
        )
    return torch.device("cuda", index), config.distributed_backend or "nccl"


def settle_on(device: torch.device, config: ParallelConfig) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
        # Buffers that NCCL registers during capture clash with torch's expandable segments.
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        if config.deterministic_mode:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
    allocator.return_freed_memory(device)


def _share_cores(supervisor: Supervisor) -> None:
    """CPU ranks split the cores that they have in common. torchrun would leave most idle."""
    can_ask = hasattr(os, "sched_getaffinity")
    cores = sorted(os.sched_getaffinity(0) if can_ask else range(os.cpu_count() or 1))
    sharers, asked = _sharers(supervisor, str(cores)), os.environ.get("OMP_NUM_THREADS")
    if len(sharers) > 1 and (not asked or (asked == "1" and "TORCHELASTIC_RUN_ID" in os.environ)):
        torch.set_num_threads(max(1, len(cores) // len(sharers)))


def _sharers(supervisor: Supervisor, device: str) -> list[int]:
    mine = [socket.gethostname(), device]
    return [rank for rank, its in enumerate(supervisor.share("device", mine)) if its == mine]
