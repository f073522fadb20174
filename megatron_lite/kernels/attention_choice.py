"""Which kernel computes attention, and which release of FlashAttention stands behind "flash".

"cuDNN"      cuDNN's fused attention, wherever torch itself would choose it
"flash"      FlashAttention-2 (Dao, https://arxiv.org/abs/2307.08691), or a later release
"efficient"  torch's memory-efficient kernel, for fp32, older GPUs and very large heads
"blocked"    our own, in blocked_attention.py, for CPUs and whatever the others refuse
"""

import functools

import torch
from torch.nn import attention as torch_attention

from megatron_lite import torch_internals
from megatron_lite.messages import first_line, log

HEAD_MULTIPLE = 8  # torch's GPU kernels need this of a head's size
PROBED_LENGTH = 256  # torch's choice is the same for all longer sequences

# Compute capabilities.
AMPERE = (8, 0)
HOPPER = (9, 0)
BLACKWELL = (10, 0)

# By the major compute capability: the releases that torch can call, the fastest first.
NEWER_FLASH_VERSIONS = {9: (3, 4), 10: (4,)}


def kernel_name(
    device: torch.device,
    dtype: torch.dtype,
    length: int,
    head_sizes: tuple[int, int],  # of the queries and keys, and of the values
    documents: bool,
    dropout: bool,
    window: bool,
    sinks: bool = False,
) -> str:
    """Choose the attention kernel, given whether there are documents, dropout, a window or sinks.

    Sinks need a kernel's two passes one by one, which on documents only flash and ours offer.
    """
    if device.type == "cpu":
        return "blocked"
    has_gpu = device.type == "cuda" and torch.cuda.is_available()
    # Where there is no GPU to ask, as in planning, a recent one is assumed.
    capability = torch.cuda.get_device_capability(device) if has_gpu else HOPPER

    if not _flash_takes(dtype, max(head_sizes), capability):
        # The efficient kernel has no window, and has dropout for sequences of one length only.
        if window or (documents and (dropout or sinks)):
            return "blocked"
        return "efficient"

    # cuDNN would round a dropout rate to sixteenths, and torch gives it no window.
    if not has_gpu or dropout or window or (documents and sinks):
        return "flash"
    key_size, value_size = (padded_size(size) for size in head_sizes)
    if _uses_cudnn(dtype, min(length, PROBED_LENGTH), key_size, value_size, documents):
        return "cuDNN"
    return "flash"


def describe_kernel(name: str) -> str:
    """Describe an attention kernel for the log, as "cuDNN attention" or "flash attention 3"."""
    newer_flash = torch_attention.current_flash_attention_impl()
    if name == "flash" and newer_flash:
        return f"flash attention {newer_flash.removeprefix('FA')}"
    return f"{name} attention"


def padded_size(head_size: int) -> int:
    """Round a head's size up to one that torch's GPU kernels take."""
    return head_size + -head_size % HEAD_MULTIPLE


def _flash_takes(dtype: torch.dtype, head_size: int, capability: tuple[int, int]) -> bool:
    """Whether FlashAttention can train with this type and size of head, on such a GPU."""
    largest_head = 256 if capability in (AMPERE, HOPPER, BLACKWELL) else 192
    return dtype != torch.float32 and capability >= AMPERE and head_size <= largest_head


def _uses_cudnn(
    dtype: torch.dtype, length: int, key_size: int, value_size: int, documents: bool
) -> bool:
    """Whether to give cuDNN this attention, which FlashAttention could compute as well."""
    if torch_attention.current_flash_attention_impl():  # FlashAttention 3 or 4 is active
        return False
    if documents and torch.are_deterministic_algorithms_enabled():  # `varlen_attn` does not ask
        return False
    return _torch_prefers_cudnn(dtype, length, key_size, value_size, documents)


torch_internals.mark_constant(_uses_cudnn)  # the compiler calls it, and does not trace it
# torch's answer follows its choice of flash kernel, which is the process's, and so is this cache.
_torch_prefers_cudnn = functools.cache(torch_internals.prefers_cudnn)


def choose_flash_version(
    asked: int | None,
    device: torch.device,
    dtype: torch.dtype,
    head_size: int,
    has_dropout: bool,
    has_window: bool,
) -> None:
    """Make torch use FlashAttention 3 or 4 for this run, if one is installed and works.

    `asked` is the value of --flash-attention-version. With None, the fastest is taken.
    """
    # An earlier run in this process may have chosen otherwise.
    _torch_prefers_cudnn.cache_clear()
    _restore_builtin_flash()

    if dtype == torch.float32 or has_dropout:
        obstacle = "it needs --bf16 or --fp16, and --attention-dropout 0"
    else:
        obstacle = "torch does not have it for this device"
        for version in _newer_flash_versions(device, asked):
            try:
                torch_attention.activate_flash_attention_impl(f"FA{version}")
                _try_flash(device, dtype, padded_size(head_size), has_window)
                return
            except Exception as error:  # a package at odds with its dependencies can raise anything
                obstacle = f"it fails with {first_line(error)!r}"
                _restore_builtin_flash()

    # On a GPU, version 2 is torch's own, and needs no activating.
    if asked and (asked > 2 or device.type != "cuda"):
        log.warning("--flash-attention-version %d has no effect: %s", asked, obstacle)


def _newer_flash_versions(device: torch.device, asked: int | None) -> list[int]:
    """The releases of FlashAttention after 2 that are worth trying, the fastest first."""
    if device.type != "cuda":
        return []
    major, _ = torch.cuda.get_device_capability(device)
    versions = NEWER_FLASH_VERSIONS.get(major, ())
    return [version for version in versions if asked is None or version == asked]


def _try_flash(device: torch.device, dtype: torch.dtype, head_size: int, has_window: bool) -> None:
    """Run the active FlashAttention once, forward and backward, so that what it lacks raises."""
    x = torch.zeros(1, PROBED_LENGTH, 1, head_size, dtype=dtype, device=device, requires_grad=True)
    window_sides = (1, 0) if has_window else ()
    y = torch_internals.ATTENTION["flash"](x, x, x, None, PROBED_LENGTH, 0.0, 1.0, *window_sides)
    y.backward(torch.zeros_like(y))


def _restore_builtin_flash() -> None:
    if torch_attention.current_flash_attention_impl():
        torch_attention.restore_flash_attention_impl()
