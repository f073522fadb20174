"""Muon, windows and the other parts of modern models, on the CUDA path."""

import pytest

from tests.cuda.counting import in_each_step
from tests.cuda.helpers import (
    EAGER,
    GPT_124M,
    LLAMA_8B,
    MASKED,
    PIPELINE,
    SEQUENCE,
    SHARDED,
    SMALL,
    on_the_gpu,
    train,
)
from tests.cuda.lone_rank import plan_and_peak
from tests.model.helpers import MODERN
from tests.ranks import ROOT, Job
from tests.runtime.commands import PYTHON, launch

ALL = f"{SMALL} {MODERN} --optimizer muon --qk-norm-across-heads"


@pytest.mark.parametrize("flags", ["", f"{EAGER} {MASKED}"], ids=["compiled", "masked"])
def test_they_add_no_wait_between_log_lines(flags):
    flags = f"{ALL} {flags} --bf16 --train-iters 4 --log-interval 9"
    assert in_each_step("waits", flags) == [[0, 0, 0]]


def test_the_fast_preset_adds_no_wait_between_log_lines():
    flags = f"{SMALL} --preset fast {MASKED} --bf16 --train-iters 4 --log-interval 9"
    assert in_each_step("waits", flags) == [[0, 0, 0]]


def test_the_fast_preset_times_its_steps_and_trains_with_graphs():
    flags = "--preset fast --train-minutes 1 --num-layers 2 --seq-length 64 --global-batch-size 4"
    flags += " --mock-data --tokenizer-type NullTokenizer --vocab-size 999 --eval-iters 0"
    assert "chose --num-layers 2" in train(f"{flags} --bf16 {EAGER} --exit-interval 6").stdout


def test_in_fp32_a_window_falls_back_on_tiles():
    assert "blocked attention" in train(f"{ALL} {EAGER} --muon-fp32-matmul-prec high").stdout


def test_they_train_on_eight_ranks_and_generate_past_the_window(tmp_path):
    train(f"{ALL} --fp16 {EAGER} {SEQUENCE} {PIPELINE} 2 {SHARDED} --save {tmp_path}", 8)
    tool = f"{PYTHON} {ROOT}/tools/generate.py --load {tmp_path} --device cuda --dtype bf16"
    text = launch(f"{tool} --prompt '1 2 3 4 5 6 7' --max-new-tokens 3").succeeded().stdout
    assert len(text.split()) == 7 + 3


@pytest.mark.parametrize(
    "flags",
    [GPT_124M, f"{LLAMA_8B} --num-layers 2 --seq-length 128"],
    ids=["activations are most", "the iteration is most"],
)
def test_the_plan_is_near_the_peak_with_muon(flags):
    job = Job(1, plan_and_peak, f"{flags} {EAGER} --optimizer muon", 0, 1)
    plan, peak = on_the_gpu(job.wait(900)).results[0]
    print(f"plan {plan.total / 1e9:.2f} GB, peak {peak / 1e9:.2f} GB; {plan}")
    assert peak <= plan.total <= 1.05 * peak
