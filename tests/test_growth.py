"""Work that must grow no faster than its input. These tests count calls, and time nothing."""

from unittest.mock import patch

import pytest
import torch

import pretrain_gpt
from megatron_lite.checkpoint import shards
from megatron_lite.messages import UserError
from megatron_lite.model.gpt import GPTModel
from megatron_lite.parallel.specs import Box
from megatron_lite.planning import sample
from megatron_lite.planning.parameters import parameter_count
from megatron_lite.tools import average_checkpoints
from megatron_lite.training.settings.workload import workload_of
from tests.models import TINY, initialised, settings_of

EXPERTS = "--num-layers 1 --moe-ffn-hidden-size 8 --swiglu --disable-bias-linear --optimizer muon"
MIXED = "--num-layers 6 --num-experts 4 --moe-layer-freq 2 --value-embedding-freq 3"


def pretrain(flags):
    return pretrain_gpt.main(f"{TINY} --device cpu --no-compile --train-iters 1 {flags}".split())


def counting(owner, name):
    return patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


@pytest.mark.parametrize("mode", ["duplicated", "blockwise"])
def test_loading_and_muon_intersect_boxes_in_proportion_to_the_experts(tmp_path, mode):
    intersections = []
    for experts in (4, 16):
        folder = tmp_path / str(experts)
        flags = f"{EXPERTS} --muon-tp-mode {mode} --num-experts {experts} --save {folder}"
        pretrain(flags)
        with counting(Box, "overlap") as overlap:
            pretrain(f"{flags} --load {folder} --train-iters 2 --override-opt_param-scheduler")
        intersections.append(overlap.call_count)
    assert 0 < intersections[1] <= 4 * intersections[0]


def test_averaging_opens_and_parses_each_file_of_shards_once(tmp_path):
    pretrain(f"--train-iters 3 --save {tmp_path}/run --save-interval 1")
    with counting(shards, "_map_file") as opened, counting(shards, "_parse_header") as parsed:
        words = f"--load {tmp_path}/run --last 3 --save {tmp_path}/mean"
        assert average_checkpoints.main(words.split()) == 0
    assert opened.call_count == parsed.call_count == 3


def test_a_model_that_is_far_too_deep_is_refused_without_building_its_layers():
    with counting(GPTModel, "make_layer") as built, pytest.raises(UserError, match="of memory"):
        pretrain("--num-layers 4096 --hidden-size 4096")
    assert built.call_count < 20


@pytest.mark.parametrize(
    "flags",
    [MIXED, f"{MIXED} --mtp-num-layers 2 --freeze *.mlp.*", f"{MIXED} --freeze blocks.[3-5].*"],
)
def test_the_layers_that_stand_in_give_the_sizes_of_the_whole_model(flags):
    settings = settings_of(
        f"{flags} --position-embedding-type rope --make-vocab-size-divisible-by 1"
    )
    model, _ = initialised(settings)
    work = workload_of(settings, torch.device("cpu"))
    assert len(work.buckets(0)) == len(model.store.buckets)
    assert work.memory(0).gradients == sum(
        bucket.gradients.nbytes for bucket in model.store.buckets if bucket.is_trained
    )
    counted = sample.sample_of(model.spec, model.recipe).counted_parameters()
    elements = sum(copies * parameter.numel() for parameter, copies in counted.items())
    assert elements == sum(parameter.numel() for parameter in model.parameters())
    if not model.spec.mtp_layers:
        assert parameter_count(settings.architecture, settings.recipe) == elements
