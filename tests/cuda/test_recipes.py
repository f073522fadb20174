"""Recipes and the store on the CUDA path."""

import torch

from megatron_lite import api
from megatron_lite.training import setup
from tests.cuda import lone_rank
from tests.cuda.counting import in_each_step
from tests.cuda.helpers import EAGER, GPT_124M, PIPELINE, SEQUENCE, SHARDED, SMALL, train
from tests.faults import inject
from tests.ranks import ROOT, Job

EVERY_EXAMPLE = f"--recipe {ROOT}/tests/model/recipes/every_example.py"


def test_every_example_at_once_compiles_and_adds_no_wait_between_log_lines():
    flags = f"{SMALL} --bf16 {EVERY_EXAMPLE} --freeze position* --train-iters 4 --log-interval 9"
    assert in_each_step("waits", flags) == [[0, 0, 0]]


def test_they_train_and_save_on_eight_ranks(tmp_path):
    layout = f"{SEQUENCE} {PIPELINE} 2 {SHARDED}"
    run = train(
        f"{SMALL} --fp16 {EAGER} {EVERY_EXAMPLE} {layout} --save {tmp_path} --async-save", 8
    )
    assert "stands in" not in run.stdout and "successfully saved" in run.stdout


def _note_the_peak_of_building():
    lone_rank.leave_the_weights_undrawn()
    figures = []

    def note(*_):
        figures.extend([torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()])

    inject(setup, "build_model", after=note)
    return lambda: figures


def test_building_allocates_no_block_twice():
    flags = f"{GPT_124M} {EAGER} --train-iters 1 --eval-iters 0"
    peak, held = train(flags, before=_note_the_peak_of_building).results[0]
    assert 0 <= peak - held < 2**20 and held > 18 * 124e6


def _wrap_a_model_twice():
    with api.parallel_groups() as groups:
        model = torch.nn.LayerNorm(8)
        stores = [api.DistributedOptimizer(model, groups)._store for _ in range(2)]
        model(torch.ones(8, device=groups.device)).sum().backward()
        return [len(store._accumulator._waiting) for store in stores]


def test_the_newer_of_two_optimizers_gets_the_gradients():
    assert Job(1, _wrap_a_model_twice).wait().succeeded().results == [[0, 2]]
