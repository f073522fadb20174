import pytest
import torch
import torch.nn.functional as F

from megatron_lite.kernels import ordinary_linear as kernel


@pytest.mark.parametrize("onednn_is_faster", [False, True])
@pytest.mark.parametrize("outputs", [512, 515])  # whole blocks, and not
@pytest.mark.parametrize("rows", [(1, 1), (1, 3), (2, 2), (3, 5), (8, 5)])
def test_each_kernel_for_a_large_weight_gives_torchs_result(
    rows, outputs, onednn_is_faster, monkeypatch
):
    if onednn_is_faster and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(kernel, "ONEDNN_IS_FASTER", onednn_is_faster)
    torch.manual_seed(0)
    x = torch.randn(*rows, 256).transpose(0, 1)
    weight = torch.randn(outputs, 256) / 16
    bias = torch.randn(outputs)
    assert weight.numel() >= kernel.LARGE_WEIGHT
    with torch.inference_mode():
        y = kernel.ordinary_linear(x, weight, bias)
    torch.testing.assert_close(y, F.linear(x, weight, bias))
