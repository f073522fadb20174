"""The arithmetic that a model needs, and what a device can do."""

import functools
import time

import torch

from megatron_lite.flags.model import Architecture
from megatron_lite.kernels.matmul import widened

# The makers' dense half-precision TFLOP/s, by the first of these that a GPU's name contains.
HALF_PRECISION_PEAKS = {
    "H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200 NVL": 835, "H200": 989,
    "A100": 312, "L40S": 362,
}  # fmt: skip


def flops_per_token(model: Architecture, seq_length: int) -> int:
    """Forward and backward, as Megatron counts: half of causal attention, and no recomputation."""
    queries = model.qkv_sizes[0]
    width = sum(model.qkv_sizes) + queries + (2 + model.swiglu) * model.ffn_hidden_size
    block = model.hidden_size * width + queries * seq_length
    return 6 * (model.num_layers * block + model.hidden_size * model.vocabulary)


@functools.cache
def peak_flops(device: torch.device, dtype: str) -> float:
    """What utilisation is a share of: the maker's figure where known, or else a measured one."""
    if device.type == "cuda" and dtype != "float32":
        for name, teraflops in HALF_PRECISION_PEAKS.items():
            if name in torch.cuda.get_device_name(device):
                return teraflops * 1e12
    return matmul_rate(device, getattr(torch, dtype))


def matmul_rate(device: torch.device, dtype: torch.dtype, repeats: int = 5) -> float:
    """The best FLOP/s of a large matrix product, in the type that our kernels would use."""
    n = 1536 if device.type == "cpu" else 8192
    a = widened(torch.randn(n, n, device=device).to(dtype))
    result, times = torch.empty_like(a), []
    for _ in range(repeats):
        start = time.perf_counter()
        torch.mm(a, a, out=result)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * n**3 / min(times)
