import math

import numpy as np

from megatron_lite.data.indexed import write_index
from tests.models import TINY
from tests.ranks import GPT2, train


def test_the_start_summary_names_model_layout_device_data_and_start():
    run = train(f"{GPT2} --train-iters 1 --pipeline-model-parallel-size 3", 3).succeeded()
    for words in (
        "64,192 parameters",
        "pipeline 3",
        "uneven stages of 1, 2, 1 layers",
        "device: cpu",
    ):
        assert run.stdout.count(words) == 1
    assert "a_text_document" in run.stdout and "epochs" in run.stdout and "new run" in run.stdout
    assert run.stderr == ""


def test_a_batch_whose_tokens_are_all_masked_gives_no_nan(tmp_path):
    np.full(400, 99, np.uint16).tofile(tmp_path / "ends.bin")
    with open(tmp_path / "ends.idx", "wb") as file:
        write_index(file, np.full(4, 100), np.dtype(np.uint16))
    flags = TINY.replace("--mock-data", f"--data-path {tmp_path}/ends --split 1 --eod-mask-loss")
    run = train(flags).succeeded()
    assert run.losses == run.figures("grad norm") == dict.fromkeys(range(1, 5), 0)


def test_nccl_with_no_gpu_falls_back_to_gloo_with_one_notice():
    run = train(f"{TINY} --distributed-backend nccl", 2).succeeded()
    assert run.stdout.count("uses gloo on the CPU") == 1
    assert len(run.losses) == 4 and all(map(math.isfinite, run.losses.values()))
