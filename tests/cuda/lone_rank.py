"""One rank of a job of any size, with no peers: under the driver, NCCL answers at once."""

import dataclasses

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg

import pretrain_gpt
from megatron_lite.kernels.compiler import set_compilation
from megatron_lite.messages import log_to_console
from megatron_lite.parallel import groups as groups_module
from megatron_lite.parallel.collectives import Group
from megatron_lite.runtime.device import configure_device
from megatron_lite.runtime.stopping import Stopper
from megatron_lite.runtime.supervisor import Supervisor
from megatron_lite.training import setup
from megatron_lite.training.settings import read_settings
from megatron_lite.training.settings.workload import workload_of
from megatron_lite.training.start import loading
from tests.faults import inject, replace

ID_BYTES = 128


class LoneStore(dist.Store):
    """It answers as if a peer had written each of NCCL's ids."""

    def set(self, key, value): ...

    def wait(self, keys, timeout=None): ...

    def add(self, key, value):
        return value

    def check(self, keys):
        return False

    def clone(self):
        return self

    def get(self, key):
        return bytes(ID_BYTES)


STORE = LoneStore()


def leave_the_weights_undrawn():
    """Those of a large model take minutes, and no value reaches the device."""
    replace(loading, "fill_weights", lambda *_, **__: None)


def _handle_for_nccl_only(new_handle, ranks, backend, *rest):
    return None if backend == "gloo" else new_handle(ranks, backend, *rest)


def pretrain(flags, rank, world_size):
    log_to_console()
    settings, device = read_settings(flags.split(), world_size), torch.device("cuda", rank % 8)
    configure_device(device, settings.parallel)
    set_compilation(settings.model.compile)
    dist.init_process_group("fake", store=STORE, rank=rank, world_size=world_size)
    inject(groups_module, "new_handle", instead=_handle_for_nccl_only)
    groups = groups_module.make_groups(
        settings.layout, device, "nccl", sequence_parallel=settings.parallel.sequence_parallel
    )
    leave_the_weights_undrawn()
    supervisor = Supervisor(owns_process=False)
    groups = dataclasses.replace(groups, host=Group())
    stopper = Stopper(settings.exit, supervisor, settings.saves, transitions=[])
    with setup.open_session(settings, groups, supervisor, stopper) as session:
        pretrain_gpt.pretrain(session)
    return settings


def plan_and_peak(flags, rank, world_size):
    settings = pretrain(flags, rank, world_size)
    stage = rank * settings.layout.pipeline // world_size
    plan = workload_of(settings, torch.device("cuda")).memory(stage)
    return plan, torch.cuda.max_memory_allocated()
