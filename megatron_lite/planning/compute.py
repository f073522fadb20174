"""The arithmetic that a model needs, and what a device can do."""

import functools
import time

import torch

from megatron_lite.arguments.flags.model import Architecture, ModelOptionFlags
from megatron_lite.kernels.matmul import matmul, upcast
from megatron_lite.model.recipe import NO_RECIPE, Recipe
from megatron_lite.parallel.groups import Groups
from megatron_lite.planning.blocks import block_costs

# The makers' dense half-precision TFLOP/s, by the first of these that a GPU's name contains.
HALF_PRECISION_PEAKS = {
    "H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200 NVL": 835, "H200": 989,
    "A100": 312, "L40S": 362,
}  # fmt: skip


@functools.lru_cache(maxsize=16)
def flops_per_token(architecture: Architecture, seq_length: int, recipe: Recipe = NO_RECIPE) -> int:
    """Forward and backward, as Megatron counts: half of causal attention, and no recomputation."""
    costs = block_costs(architecture, recipe, ModelOptionFlags(), Groups(), (seq_length, 1))
    logits = architecture.vocabulary * (1 + architecture.mtp_num_layers)
    forward = sum(cost.flops for cost in costs) // seq_length
    return 3 * (forward + 2 * architecture.hidden_size * logits)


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
    a = upcast(torch.randn(n, n, device=device).to(dtype))
    result, times = None if a.is_cpu else torch.empty_like(a), []
    for _ in range(repeats):
        start = time.perf_counter()
        matmul(a, a.T, result)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * n**3 / min(times)
