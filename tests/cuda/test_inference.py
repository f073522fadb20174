"""Loaded models on the CUDA path: their logits, gradients and generations are the CPU's."""

import pytest

from tests import ranks as on_cpu
from tests.cuda.simulation import values
from tests.gpu_check import inference
from tests.gpu_check.flags import HYBRID
from tests.ranks import Job, recorded

MODELS = {name: recorded(name)["flags"] for name in ("gpt2", "qwen3_moe", "deepseek")}
MODELS["hybrid"] = HYBRID


def check_with_values(folder):
    values.compute_from_now_on()
    inference.compare(folder, "cuda")


@pytest.mark.parametrize("name", MODELS)
def test_a_loaded_model_computes_what_the_cpu_does(name, tmp_path):
    on_cpu.train(f"{MODELS[name]} --exit-interval 2 --save {tmp_path}").succeeded()
    Job(1, check_with_values, tmp_path).wait().succeeded()
