"""Choosing this rank's GPU, or its share of the CPU's cores, and the backend for collectives."""

import os
import socket
from pathlib import Path

import torch

from megatron_lite.arguments.flags.parallel import ParallelConfig
from megatron_lite.messages import UserError, log
from megatron_lite.runtime import allocator
from megatron_lite.runtime.supervisor import Supervisor


def choose_device(config: ParallelConfig, supervisor: Supervisor) -> tuple[torch.device, str]:
    """Return this rank's device, and the name of its `torch.distributed` backend.

    All ranks must call this, since they compare their choices.
    """
    if config.device != "cpu" and torch.cuda.is_available() and torch.cuda.device_count() > 0:
        index = _choose_gpu(supervisor)
        _require_own_gpu(index, config, supervisor)
        return torch.device("cuda", index), config.distributed_backend or "nccl"

    if config.device == "cuda" or (config.device == "auto" and _has_nvidia_devices()):
        raise UserError(
            f"torch {torch.__version__} cannot use a GPU here; install a build for CUDA that "
            "matches the driver, or give --device cpu"
        )
    if config.distributed_backend == "nccl":
        log.warning("--distributed-backend nccl needs GPUs, so this run uses gloo on the CPU")
    _divide_cores(supervisor)
    return torch.device("cpu"), "gloo"


def configure_device(device: torch.device, config: ParallelConfig) -> None:
    """Make `device` the current one, and set the process-wide options that training on it needs."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        # Buffers that NCCL registers while a CUDA graph is captured clash with torch's expandable
        # segments.
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        if config.deterministic_mode:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
    allocator.return_freed_memory(device)


def _has_nvidia_devices() -> bool:
    """Whether the machine has a GPU that the user has not hidden, whatever torch can use."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    return any(Path("/dev").glob("nvidia[0-9]*"))


def _choose_gpu(supervisor: Supervisor) -> int:
    """The index of the GPU that the calling program has selected, or else of the local rank's."""
    job = supervisor.job
    if job.launcher == "caller" and torch.cuda.is_initialized():
        return torch.cuda.current_device()
    local_rank = job.local_rank
    if local_rank is None:
        local_rank = supervisor.hosts[: job.rank].count(socket.gethostname())
    return local_rank % torch.cuda.device_count()


def _require_own_gpu(index: int, config: ParallelConfig, supervisor: Supervisor) -> None:
    """Refuse a GPU that another rank has chosen too, unless the user has asked for gloo."""
    # By UUID and not by index, since each task may see a different GPU as its only one.
    uuid = str(torch.cuda.get_device_properties(index).uuid)
    ranks = _ranks_that_use(uuid, supervisor)
    if len(ranks) > 1 and config.distributed_backend != "gloo":
        raise UserError(
            f"ranks {ranks[0]} and {ranks[1]} would share a GPU: {socket.gethostname()} has "
            f"{supervisor.job.local_size} ranks, which see {torch.cuda.device_count()} GPU(s); "
            "give each rank its own, or let them share with --distributed-backend gloo"
        )


def _divide_cores(supervisor: Supervisor) -> None:
    """Split the CPU's cores evenly among the ranks that may run on them."""
    if hasattr(os, "sched_getaffinity"):
        cores = sorted(os.sched_getaffinity(0))
    else:
        cores = list(range(os.cpu_count() or 1))
    ranks = _ranks_that_use(str(cores), supervisor)
    if len(ranks) > 1 and not _has_user_set_threads():
        torch.set_num_threads(max(1, len(cores) // len(ranks)))


def _has_user_set_threads() -> bool:
    """Whether OMP_NUM_THREADS is set, other than by torchrun, whose 1 leaves most cores idle."""
    threads = os.environ.get("OMP_NUM_THREADS")
    if threads == "1" and "TORCHELASTIC_RUN_ID" in os.environ:
        return False
    return bool(threads)


def _ranks_that_use(hardware: str, supervisor: Supervisor) -> list[int]:
    """The ranks on this host that name the same GPU, or the same cores, as this rank does."""
    choice = [socket.gethostname(), hardware]
    choices = supervisor.all_gather("device", choice)
    return [rank for rank, other in enumerate(choices) if other == choice]
