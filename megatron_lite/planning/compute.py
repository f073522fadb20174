"""The two terms of model FLOPs utilisation (MFU): a model's FLOPs, and a device's peak FLOP/s."""

import functools
import time

import torch

from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.arguments.flags.model_options import ModelOptionFlags
from megatron_lite.arguments.model_options import model_options
from megatron_lite.arguments.model_spec import model_spec
from megatron_lite.kernels.matmul import matmul, upcast
from megatron_lite.model.recipe import NO_RECIPE, Recipe
from megatron_lite.planning.blocks import block_flops

# The makers' dense half-precision TFLOP/s, by the first of these that a GPU's name contains.
HALF_PRECISION_PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "H200 NVL": 835,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
}


@functools.lru_cache(maxsize=16)
def flops_per_token(architecture: Architecture, seq_length: int, recipe: Recipe = NO_RECIPE) -> int:
    """Count the FLOPs of one token's forward and backward pass.

    As in Megatron, causal attention counts half, and recomputation does not count.
    """
    spec = model_spec(architecture)
    options = model_options(ModelOptionFlags())
    in_blocks = sum(block_flops(spec, recipe, options, seq_length)) // seq_length
    predictions = 1 + len(spec.mtp_depths)  # each depth of MTP runs the output layer again
    in_output_layer = 2 * spec.hidden_size * spec.vocab_size * predictions
    return 3 * (in_blocks + in_output_layer)  # backward takes twice the FLOPs of forward


@functools.cache
def peak_flops(device: torch.device, dtype: str) -> float:
    """Return the FLOP/s that MFU is a share of: the maker's figure if known, or a measured one."""
    if device.type == "cuda" and dtype != "float32":
        device_name = torch.cuda.get_device_name(device)
        for name, teraflops in HALF_PRECISION_PEAKS.items():
            if name in device_name:
                return teraflops * 1e12
    return matmul_rate(device, getattr(torch, dtype))


def matmul_rate(device: torch.device, dtype: torch.dtype, repeats: int = 5) -> float:
    """Measure the best FLOP/s of a large matmul, in the dtype that our kernels would compute in."""
    size = 1536 if device.type == "cpu" else 8192
    matrix = upcast(torch.randn(size, size, device=device).to(dtype))
    out = None if matrix.is_cpu else torch.empty_like(matrix)
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        matmul(matrix, matrix.T, out)[0, 0].item()  # reading an element waits for the device
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)
