"""Which kernel computes attention, and which release of FlashAttention stands behind "flash"."""

import functools

import torch
from torch.nn import attention as torch_attention

from megatron_lite import torch_internals
from megatron_lite.messages import first_line, log

HEAD_MULTIPLE = 8  # torch's GPU kernels need this of a head's size
PROBED_LENGTH = 256  # torch's choice is the same for all longer sequences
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
) -> str:
    if device.type == "cpu":
        return "blocked"
    # Where there is no GPU to ask, as in planning, a recent one is assumed.
    is_at_hand = device.type == "cuda" and torch.cuda.is_available()
    capability = torch.cuda.get_device_capability(device) if is_at_hand else (9, 0)
    largest_head = 256 if capability in ((8, 0), (9, 0), (10, 0)) else 192
    if dtype == torch.float32 or capability < (8, 0) or max(head_sizes) > largest_head:
        # torch offers the efficient kernel's dropout for sequences of one length only.
        return "blocked" if window or (documents and dropout) else "efficient"
    # cuDNN would round a dropout rate to sixteenths, and torch gives it no window.
    if not is_at_hand or dropout or window:
        return "flash"
    key_size, value_size = (padded_size(size) for size in head_sizes)
    length = min(length, PROBED_LENGTH)
    return "cuDNN" if _is_for_cudnn(dtype, length, key_size, value_size, documents) else "flash"


def padded_size(head_size: int) -> int:
    return head_size + -head_size % HEAD_MULTIPLE


def _is_for_cudnn(
    dtype: torch.dtype, length: int, key_size: int, value_size: int, documents: bool
) -> bool:
    if torch_attention.current_flash_attention_impl():
        return False
    if documents and torch.are_deterministic_algorithms_enabled():  # `varlen_attn` does not ask
        return False
    return _torch_prefers_cudnn(dtype, length, key_size, value_size, documents)


torch_internals.mark_constant(_is_for_cudnn)
_torch_prefers_cudnn = functools.cache(torch_internals.prefers_cudnn)


def choose_flash_version(
    asked: int | None,
    device: torch.device,
    dtype: torch.dtype,
    head_size: int,
    has_dropout: bool,
    has_window: bool,
) -> None:
    """For a run: let torch call FlashAttention 3 or 4, if one is installed and can serve."""
    _torch_prefers_cudnn.cache_clear()
    _restore_torchs_flash()  # after an earlier run in this process
    major = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
    versions = [n for n in NEWER_FLASH_VERSIONS.get(major, ()) if asked in (None, n)]
    obstacle = "torch does not have it for this device"
    if dtype == torch.float32 or has_dropout:
        obstacle = "it needs --bf16 or --fp16, and --attention-dropout 0"
        versions = []
    for version in versions:
        try:
            torch_attention.activate_flash_attention_impl(f"FA{version}")
            return _try_flash(device, dtype, padded_size(head_size), has_window)
        except Exception as error:  # a package that does not fit its own dependencies raises any
            obstacle = f"it fails with {first_line(error)!r}"
            _restore_torchs_flash()
    if asked and (asked > 2 or device.type != "cuda"):
        log.warning("--flash-attention-version %d has no effect: %s", asked, obstacle)


def _try_flash(device: torch.device, dtype: torch.dtype, head_size: int, has_window: bool) -> None:
    """Raises if a release lacks a head's size, or a window's backward pass."""
    x = torch.zeros(1, PROBED_LENGTH, 1, head_size, dtype=dtype, device=device, requires_grad=True)
    sides = (1, 0) if has_window else ()
    y = torch_internals.ATTENTION["flash"](x, x, x, None, PROBED_LENGTH, 0.0, 1.0, *sides)
    y.backward(torch.zeros_like(y))


def _restore_torchs_flash() -> None:
    if torch_attention.current_flash_attention_impl():
        torch_attention.restore_flash_attention_impl()


def describe_kernel(name: str) -> str:
    """As in "cuDNN attention" or "flash attention 3"."""
    newer = torch_attention.current_flash_attention_impl()
    if name == "flash" and newer:
        return f"flash attention {newer.removeprefix('FA')}"
    return f"{name} attention"
