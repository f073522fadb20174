import pytest
import torch

from megatron_lite.kernels import grouped
from tests.kernels import twins


@pytest.mark.parametrize("stale", [False, True])
@pytest.mark.parametrize("dtype", twins.TOLERANCES)
def test_one_expert_at_a_time(dtype, stale):
    twins.check_grouped(dtype, grouped.grouped_linear, stale)


@pytest.mark.parametrize("stale", [False, True])
def test_the_grouped_matmul_of_gpus(stale, monkeypatch):
    monkeypatch.setattr(grouped, "_has_grouped_matmul", lambda *_: True)
    twins.check_grouped(torch.bfloat16, grouped.grouped_linear, stale)
