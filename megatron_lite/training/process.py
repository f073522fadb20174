"""Settling this process at the edge: its device, threads and allocator, and its groups."""

import ctypes
import json
import os
import platform
from dataclasses import fields
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from megatron_lite.arguments.sections import TRAINING_SECTIONS
from megatron_lite.config.flag import REQUIRED, spell
from megatron_lite.config.parallel import ParallelConfig
from megatron_lite.kernels.compiler import set_compilation
from megatron_lite.launch.job import Job
from megatron_lite.launch.supervisor import Supervisor
from megatron_lite.messages import UserError, log
from megatron_lite.parallel.comm import naming_lost_ranks
from megatron_lite.parallel.groups import Groups, make_groups
from megatron_lite.training.settings import Settings

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
# Where files lie may differ from node to node. What they hold is compared on its own.
LOCATIONS = ("_path", "_file", "_dir", "tokenizer_model", "init_from_hf")


def connect(settings: Settings, supervisor: Supervisor) -> Groups:
    job, parallel = supervisor.job, settings.parallel
    timeout = timedelta(minutes=parallel.distributed_timeout_minutes)
    if job.world_size > 1:
        store = supervisor.meet(timeout)
        with naming_lost_ranks():
            _require_same_flags(settings, store, job.rank)
    device, backend = choose_device(parallel, job)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        if parallel.deterministic_mode:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
        if settings.precision.bf16 and torch.cuda.get_device_capability(device) < (8, 0):
            raise UserError(
                f"--bf16 needs a newer GPU than {torch.cuda.get_device_name()}; use --fp16"
            )
    else:
        keep_freed_memory()
        _share_cores(job)
    set_compilation(settings.model.compile)
    if job.world_size > 1 and not dist.is_initialized():
        with naming_lost_ranks():
            dist.init_process_group(
                "gloo", store=store, rank=job.rank, world_size=job.world_size, timeout=timeout
            )
        supervisor.cleanup.callback(dist.destroy_process_group)
    return make_groups(settings.layout, device, backend, timeout)


def disconnect(groups: Groups, supervisor: Supervisor) -> None:
    """Leave together, since rank 0 may serve the store that the others watch."""
    groups.host.share(None)
    supervisor.stop_watching()
    groups.host.share(None)


def choose_device(config: ParallelConfig, job: Job) -> tuple[torch.device, str]:
    gpus = torch.cuda.device_count() if config.device != "cpu" and torch.cuda.is_available() else 0
    if not gpus:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if config.device == "cuda" or (config.device == "auto" and _has_gpus() and not hidden):
            raise UserError(
                f"torch {torch.__version__} cannot use a GPU here; install a build for CUDA that "
                "matches the driver, or give --device cpu"
            )
        if config.distributed_backend == "nccl":
            log.warning("--distributed-backend nccl needs GPUs, so this run uses gloo on the CPU")
        return torch.device("cpu"), "gloo"
    if job.local_size > gpus and config.distributed_backend != "gloo":
        raise UserError(
            f"this node has {job.local_size} ranks but {gpus} GPU(s); start fewer ranks on it, or "
            "let them share with --distributed-backend gloo"
        )
    return torch.device("cuda", job.local_rank % gpus), config.distributed_backend or "nccl"


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, and their page faults slow every step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)


def _share_cores(job: Job) -> None:
    """Several CPU ranks split the node's cores. torchrun's own default would leave most idle."""
    asked = os.environ.get("OMP_NUM_THREADS")
    if job.local_size > 1 and (not asked or (asked == "1" and "TORCHELASTIC_RUN_ID" in os.environ)):
        cores = os.cpu_count() or 1
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
        torch.set_num_threads(max(1, allowed // job.local_size))


def _has_gpus() -> bool:
    return any(Path("/dev").glob("nvidia[0-9]*"))


def _require_same_flags(settings: Settings, store: dist.Store, rank: int) -> None:
    spelled = {
        item.name: spell(section, item.name, settings.given.get(item.name, item.default))
        for section in TRAINING_SECTIONS
        for item in fields(section)
        if item.metadata and not item.name.endswith(LOCATIONS)
        if item.name in settings.given or item.default is not REQUIRED
    }
    if rank == 0:
        store.set("flags", json.dumps(spelled))
    first = json.loads(store.get("flags"))
    for name in sorted(spelled.keys() | first.keys()):
        if spelled.get(name) != first.get(name):
            absent = f"no --{name.replace('_', '-')}"
            raise UserError(
                f"rank {rank} was started with {spelled.get(name, absent)}, but rank 0 with "
                f"{first.get(name, absent)}; give every rank the same flags"
            )
