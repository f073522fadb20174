import pytest
import torch

from megatron_lite.kernels.compiler import set_compilation


@pytest.fixture(params=["eager", "compiled"])
def either_mode(request):
    set_compilation(request.param == "compiled")
    yield
    set_compilation(False)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
