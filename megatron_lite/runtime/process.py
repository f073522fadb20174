"""Joining the other ranks, checking that all were given the same run, and leaving together."""

import contextlib
import math
import os
import socket
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import timedelta
from functools import partial
from ipaddress import ip_address

import torch
import torch.distributed as dist

from megatron_lite.arguments.flag import REQUIRED, dashed, flags_of, spell
from megatron_lite.arguments.flags.parallel import ParallelConfig
from megatron_lite.arguments.layout import layout_of
from megatron_lite.arguments.sections import TRAINING_SECTIONS
from megatron_lite.data.datasets import Datasets
from megatron_lite.messages import UserError
from megatron_lite.model.recipe import Recipe
from megatron_lite.parallel.collectives import Group, naming_lost_ranks, new_handle
from megatron_lite.parallel.groups import Groups, make_groups
from megatron_lite.runtime.device import choose_device, configure_device
from megatron_lite.runtime.loopback import backends_on_loopback
from megatron_lite.runtime.rendezvous import LONG_TIMEOUT_FACTOR
from megatron_lite.runtime.supervisor import Supervisor

# The endings of flags that name files, which may lie elsewhere on each node. What those files hold
# is compared on its own.
PATH_FLAG_ENDINGS = ("_path", "_file", "_dir", "tokenizer_model", "recipe", "teacher")
WATCHDOG_MARGIN_SECONDS = 60.0  # by which NCCL's timeout is longer than the supervisor's


@naming_lost_ranks()
def meet(config: ParallelConfig, supervisor: Supervisor) -> None:
    """Wait for all ranks of the job to arrive, and check that they can reach one another."""
    if supervisor.job.world_size == 1:
        return
    supervisor.meet(config.distributed_timeout_minutes * 60)
    _require_reachable(supervisor.hosts)
    if supervisor.is_on_one_node:
        # For the whole run, since NCCL reads its variable only at a group's first call.
        supervisor.cleanup.enter_context(backends_on_loopback())


@naming_lost_ranks()
def form_groups(config: ParallelConfig, supervisor: Supervisor) -> Groups:
    """Choose this rank's device, and create the process groups, which last until the run ends."""
    job = supervisor.job
    layout = layout_of(config, job.world_size)
    device, backend = choose_device(config, supervisor)
    configure_device(device, config)
    if backend == "nccl" and job.world_size > 1:
        # NCCL's watchdog aborts the process at its timeout, so ours has to speak before that.
        supervisor.longest_stall = config.distributed_timeout_minutes * 60
    timeout = _collective_timeout(config, supervisor)
    if job.world_size > 1 and not dist.is_initialized():
        dist.init_process_group("gloo", None, timeout, job.world_size, job.rank, supervisor.store)
        supervisor.cleanup.callback(dist.destroy_process_group)
    groups = make_groups(
        layout, device, backend, timeout, sequence_parallel=config.sequence_parallel
    )
    for group in groups.connected():
        supervisor.cleanup.push(partial(_close_group, group))
    return groups


def background_group(config: ParallelConfig, groups: Groups, supervisor: Supervisor) -> Group:
    """A second group of all ranks, with the long timeout, for a thread that saves checkpoints.

    That thread must not share a group with the training thread, or their collectives would mix.
    """
    host = groups.host
    if host.handle is None:
        return host
    timeout = _collective_timeout(config, supervisor) * LONG_TIMEOUT_FACTOR
    group = replace(host, handle=new_handle(host.ranks, "gloo", timeout, groups.device))
    supervisor.cleanup.push(partial(_close_group, group))
    return group


@contextlib.contextmanager
def long_timeout(config: ParallelConfig, groups: Groups, supervisor: Supervisor) -> Iterator[None]:
    """Lengthen all timeouts, for work that may take one node far longer than another.

    A dead rank is still noticed. The context ends with a barrier.
    """
    timeout = _collective_timeout(config, supervisor)
    longest_stall = supervisor.longest_stall
    supervisor.longest_stall = longest_stall * LONG_TIMEOUT_FACTOR
    _set_timeouts(groups, timeout * LONG_TIMEOUT_FACTOR)
    yield
    _barrier(groups)
    supervisor.longest_stall = longest_stall
    _set_timeouts(groups, timeout)


@naming_lost_ranks()
def require_same_flags(given: Mapping[str, object], recipe: Recipe, supervisor: Supervisor) -> None:
    """Refuse a job in which this rank was given other flags, or another recipe, than rank 0."""
    rank = supervisor.job.rank
    own_flags = _spell_flags(given, recipe)
    if supervisor.job.is_elastic:
        own_flags["nnodes MIN:MAX"] = (
            f"an --nnodes for up to {supervisor.job.full_world_size} ranks"
        )
    first_flags = supervisor.all_gather("flags", own_flags if rank == 0 else None)[0]
    for name in sorted(own_flags.keys() | first_flags.keys()):
        if own_flags.get(name) != first_flags.get(name):
            absent = f"no {dashed(name)}"
            raise UserError(
                f"rank {rank} was started with {own_flags.get(name, absent)}, but rank 0 with "
                f"{first_flags.get(name, absent)}; give every rank the same flags"
            )


def require_same_data(datasets: Datasets, groups: Groups) -> None:
    """Refuse a job in which some rank has opened other data than rank 0."""
    identities = groups.host.all_gather_object(datasets.identity())
    for rank, identity in enumerate(identities):
        if identity != identities[0]:
            raise UserError(
                f"rank {rank} reads other data than rank 0; give every node the same dataset "
                "files, weights and --split"
            )


def disconnect(groups: Groups, supervisor: Supervisor) -> None:
    """End the job on all ranks together, since rank 0 may serve the store that the others watch."""
    _barrier(groups)
    supervisor.stop_watching()
    _barrier(groups)


def _barrier(groups: Groups) -> None:
    groups.host.all_gather_object(None)


def _collective_timeout(config: ParallelConfig, supervisor: Supervisor) -> timedelta:
    """The backends' timeout. Where the supervisor times stalls itself, it has to be first."""
    timeout = timedelta(minutes=config.distributed_timeout_minutes)
    if math.isfinite(supervisor.longest_stall):
        timeout += timedelta(seconds=WATCHDOG_MARGIN_SECONDS)
    return timeout


def _set_timeouts(groups: Groups, timeout: timedelta) -> None:
    for group in groups.connected():
        group.handle.set_timeout(timeout)


def _close_group(group: Group, error_type: type[BaseException] | None, *_: object) -> None:
    """Destroy a process group as the run ends. After an error, first hang up on its peers."""
    handle = group.handle
    if error_type is not None:  # the peers must not wait for a rank that raised
        if dist.get_backend(handle) == "gloo":  # which hangs up only when a receive times out
            with contextlib.suppress(RuntimeError):
                handle.recv_anysource([torch.empty(1)], 1).wait(timedelta(milliseconds=1))
        else:
            handle.abort()
    dist.destroy_process_group(handle)
    # Its threads end with the last reference. One that frees a tensor as Python exits aborts it.
    object.__setattr__(group, "handle", None)


def _require_reachable(hosts: list[str]) -> None:
    """Refuse a job of several nodes if gloo would listen where the other nodes cannot connect.

    gloo listens on the address of its host's name, which many systems map to loopback.
    """
    if len(set(hosts)) <= 1 or os.environ.get("GLOO_SOCKET_IFNAME"):
        return
    if not _host_name_has_network_address():
        raise UserError(
            f"the name {socket.gethostname()} gives no address that other nodes can reach; set "
            "GLOO_SOCKET_IFNAME to the network interface between the nodes, such as eth0"
        )


def _host_name_has_network_address() -> bool:
    """Whether this host's name resolves, and to an address other than loopback."""
    try:
        *_, socket_address = socket.getaddrinfo(socket.gethostname(), None)[0]
    except OSError:
        return False
    return not ip_address(socket_address[0]).is_loopback


def _spell_flags(given: Mapping[str, object], recipe: Recipe) -> dict[str, str]:
    """The flags that must be the same on every rank, by name, each as a message would spell it."""
    spelled = {}
    for section in TRAINING_SECTIONS:
        for item in flags_of(section):
            value = given.get(item.name, item.default)
            if value is not REQUIRED and not item.name.endswith(PATH_FLAG_ENDINGS):
                spelled[item.name] = spell(section, item.name, value)
    if recipe.record:
        spelled["recipe"] = "the recipe {name}, of checksum {crc32}".format(**recipe.record)
    return spelled
