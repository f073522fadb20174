import zlib

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from megatron_lite.parallel import collectives as comm
from megatron_lite.parallel import groups
from megatron_lite.parallel.groups import make_groups
from megatron_lite.step.executor import forward_backward
from megatron_lite.training import setup
from megatron_lite.training.guards.nan_finder import NanFinder
from tests.faults import at_each_block, inject, record_builds, replace
from tests.models import TINY, microbatches, settings_of
from tests.ranks import Job, train


def _record_reductions_and_backward_passes():
    events = []
    blocks = {}

    def noting_backward(block, y):
        layer = blocks.setdefault(block, len(blocks))
        y.register_hook(lambda _: events.append(f"b{layer}"))

    at_each_block(after=noting_backward)
    inject(comm.Group, "reduce_scatter", before=lambda *_: events.append("R"))
    return lambda: " ".join(events)


@pytest.mark.parametrize(
    ("flag", "first"), [("", "b2 b1 b0 b2 R b1 R b0"), ("--no-overlap", "b2 b1 b0 " * 2)]
)
def test_a_blocks_gradient_is_reduced_once_during_the_last_backward_pass(flag, first):
    flags = (
        f"{TINY} --num-layers 3 --train-iters 1 --global-batch-size 8 --use-distributed-optimizer"
    )
    run = train(f"{flags} {flag}", 2, before=_record_reductions_and_backward_passes).succeeded()
    events = run.results[0]
    assert events.startswith(first)
    assert events.count("R") == 3 + 4  # the blocks, two embeddings, and the final norm's two


def _checksum_the_embedding():
    models = record_builds()
    return lambda: zlib.crc32(models[0][0].word_embeddings.weight.data.view(torch.uint8).numpy())


def test_tied_embeddings_stay_equal_on_both_ends_of_a_pipeline_with_distributed_adam():
    flags = f"{TINY} --pipeline-model-parallel-size 2 --use-distributed-optimizer --bf16"
    assert len(set(train(flags, 4, before=_checksum_the_embedding).succeeded().results)) == 1


def _step_on_meta(flags, rank):
    settings, meta = settings_of(flags, 16), torch.device("meta")
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=16)
    replace(groups, "new_handle", lambda ranks, *_: dist.new_group(ranks))
    dist.batch_isend_irecv = lambda operations: []  # the fake backend has no messages
    torch.library.register_fake("aten::_fused_adamw_.tensor_lr", lambda *_, **__: None)
    model, optimizer = setup.build_model(
        settings, make_groups(settings.layout, meta, "nccl", sequence_parallel=True)
    )
    optimizer.store.observer = NanFinder(model.groups)
    batch = microbatches(torch.zeros(17, 8, dtype=torch.int64, device=meta), 2)
    loss, _ = forward_backward(model, optimizer.store, batch)
    return loss.device.type, optimizer.step(0.1, 0.1, loss_scale=8.0).device.type


@pytest.mark.parametrize("rank", [0, 15])
def test_a_step_never_waits_for_the_device_nor_mixes_in_a_cpu_tensor(rank):
    flags = """--tensor-model-parallel-size 2 --sequence-parallel --context-parallel-size 2
        --pipeline-model-parallel-size 2 --use-distributed-optimizer --bf16 --global-batch-size 16
        --hidden-dropout 0.1 --attention-dropout 0.1"""
    flags += " --position-embedding-type rope --recompute-granularity full" * bool(rank)
    assert Job(1, _step_on_meta, flags, rank).wait().succeeded().results == [("meta", "meta")]
