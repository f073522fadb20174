"""Joining the other ranks, checking that all were given the same run, and leaving together."""

import contextlib
import math
import os
import socket
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from functools import partial
from ipaddress import ip_address

import torch
import torch.distributed as dist

from megatron_lite.arguments.flag import REQUIRED, flags_of, spell
from megatron_lite.arguments.flags.parallel import ParallelConfig
from megatron_lite.arguments.layout import layout_of
from megatron_lite.arguments.sections import TRAINING_SECTIONS
from megatron_lite.data.datasets import Datasets
from megatron_lite.kernels.attention_choice import choose_flash_version
from megatron_lite.kernels.compiler import set_compilation
from megatron_lite.messages import UserError
from megatron_lite.parallel.collectives import Group, naming_lost_ranks, new_handle
from megatron_lite.parallel.groups import Groups, make_groups
from megatron_lite.runtime.device import choose_device, configure_device
from megatron_lite.runtime.loopback import backends_on_loopback
from megatron_lite.runtime.rendezvous import LONG_TIMEOUT_FACTOR
from megatron_lite.runtime.supervisor import Supervisor
from megatron_lite.training.settings import Settings

# Where files lie may differ from node to node. What they hold is compared on its own.
LOCATIONS = ("_path", "_file", "_dir", "tokenizer_model", "recipe")
WATCHDOG_MARGIN = 60.0  # seconds


def connect(settings: Settings, supervisor: Supervisor) -> Groups:
    meet(settings.parallel, supervisor)
    _require_same_flags(settings, supervisor)
    groups = form_groups(settings.parallel, supervisor)
    is_old_gpu = groups.device.type == "cuda" and torch.cuda.get_device_capability() < (8, 0)
    if settings.precision.bf16 and is_old_gpu:
        raise UserError(f"--bf16 needs a newer GPU than {torch.cuda.get_device_name()}; use --fp16")
    choose_flash_version(
        settings.model.flash_attention_version,
        groups.device,
        getattr(torch, settings.precision.name),
        head_size=max(settings.architecture.kv_channels, settings.architecture.value_size),
        has_dropout=settings.model.attention_dropout > 0,
        has_window=bool(settings.architecture.window_size),
    )
    set_compilation(settings.model.compile)
    if settings.model.compile and not supervisor.owns_process:
        torch.compiler.reset()  # or the graphs of earlier runs would reach the limit for a function
    return groups


@naming_lost_ranks()
def meet(config: ParallelConfig, supervisor: Supervisor) -> None:
    if supervisor.job.world_size > 1:
        supervisor.meet(config.distributed_timeout_minutes * 60)
        _require_reachable(supervisor.hosts)
        if supervisor.is_on_one_node:
            # For the whole run, since NCCL reads its variable only at a group's first call.
            supervisor.cleanup.enter_context(backends_on_loopback())


@naming_lost_ranks()
def form_groups(config: ParallelConfig, supervisor: Supervisor) -> Groups:
    job = supervisor.job
    layout = layout_of(config, job.world_size)
    device, backend = choose_device(config, supervisor)
    configure_device(device, config)
    if backend == "nccl" and job.world_size > 1:
        # NCCL's watchdog aborts the process at its timeout, so ours has to speak before that.
        supervisor.longest_stall = config.distributed_timeout_minutes * 60
    timeout = _timeout(config, supervisor)
    if job.world_size > 1 and not dist.is_initialized():
        dist.init_process_group("gloo", None, timeout, job.world_size, job.rank, supervisor.store)
        supervisor.cleanup.callback(dist.destroy_process_group)
    groups = make_groups(
        layout, device, backend, timeout, sequence_parallel=config.sequence_parallel
    )
    for group in groups.connected():
        supervisor.cleanup.push(partial(_close, group))
    return groups


@contextlib.contextmanager
def with_long_timeout(settings: Settings, groups: Groups, supervisor: Supervisor) -> Iterator[None]:
    """For work that may take one node far longer than another. A dead rank is still noticed."""
    timeout, stall = _timeout(settings.parallel, supervisor), supervisor.longest_stall

    def stretch(factor: int) -> None:
        supervisor.longest_stall = stall * factor
        for group in groups.connected():
            group.handle.set_timeout(timeout * factor)

    stretch(LONG_TIMEOUT_FACTOR)
    yield
    groups.host.all_gather_object(None)
    stretch(1)


def join_writers(settings: Settings, groups: Groups, supervisor: Supervisor) -> Group:
    """The group of a background save, which must not share one with the training thread."""
    host, timeout = groups.host, _timeout(settings.parallel, supervisor) * LONG_TIMEOUT_FACTOR
    if host.handle is None or not settings.checkpoint.async_save:
        return host
    writers = replace(host, handle=new_handle(host.ranks, "gloo", timeout, groups.device))
    supervisor.cleanup.push(partial(_close, writers))
    return writers


def require_same_data(datasets: Datasets, groups: Groups) -> None:
    identities = groups.host.all_gather_object(datasets.identity())
    for rank, identity in enumerate(identities):
        if identity != identities[0]:
            raise UserError(
                f"rank {rank} reads other data than rank 0; give every node the same dataset "
                "files, weights and --split"
            )


def disconnect(groups: Groups, supervisor: Supervisor) -> None:
    """Leave together, since rank 0 may serve the store that the others watch."""
    groups.host.all_gather_object(None)
    supervisor.stop_watching()
    groups.host.all_gather_object(None)


def _timeout(config: ParallelConfig, supervisor: Supervisor) -> timedelta:
    margin = WATCHDOG_MARGIN if math.isfinite(supervisor.longest_stall) else 0
    return timedelta(minutes=config.distributed_timeout_minutes, seconds=margin)


def _close(group: Group, failure: object, *_: object) -> None:
    handle = group.handle
    if failure and dist.get_backend(handle) == "gloo":
        # Peers must not wait for a rank that raised. gloo hangs up only when a receive times out.
        with contextlib.suppress(RuntimeError):
            handle.recv_anysource([torch.empty(1)], 1).wait(timedelta(milliseconds=1))
    elif failure:
        handle.abort()
    dist.destroy_process_group(handle)
    # Its threads end with the last reference. One that frees a tensor as Python exits aborts it.
    object.__setattr__(group, "handle", None)


def _require_reachable(hosts: list[str]) -> None:
    """gloo listens on the address of its host's name, which many systems map to loopback."""
    if len(set(hosts)) > 1 and not os.environ.get("GLOO_SOCKET_IFNAME"):
        with contextlib.suppress(OSError):
            if not ip_address(socket.getaddrinfo(socket.gethostname(), None)[0][4][0]).is_loopback:
                return
        raise UserError(
            f"the name {socket.gethostname()} gives no address that other nodes can reach; set "
            "GLOO_SOCKET_IFNAME to the network interface between the nodes, such as eth0"
        )


@naming_lost_ranks()
def _require_same_flags(settings: Settings, supervisor: Supervisor) -> None:
    spelled = {
        item.name: spell(section, item.name, settings.given.get(item.name, item.default))
        for section in TRAINING_SECTIONS
        for item in flags_of(section)
        if not item.name.endswith(LOCATIONS)
        if item.name in settings.given or item.default is not REQUIRED
    }
    if record := settings.recipe.record:
        spelled["recipe"] = "the recipe {name}, of checksum {crc32}".format(**record)
    rank = supervisor.job.rank
    first = supervisor.all_gather("flags", spelled if rank == 0 else None)[0]
    for name in sorted(spelled.keys() | first.keys()):
        if spelled.get(name) != first.get(name):
            absent = f"no --{name.replace('_', '-')}"
            raise UserError(
                f"rank {rank} was started with {spelled.get(name, absent)}, but rank 0 with "
                f"{first.get(name, absent)}; give every rank the same flags"
            )
