"""The simulated device's memory, which is the host's, as CPU tensors."""

import contextlib
import ctypes

import torch
from torch.utils._pytree import tree_map

DRIVER = ctypes.CDLL(None)
CPU = torch.device("cpu")


def on_host(values):
    """`values`, with a CPU view in the place of each CUDA tensor.

    Like a kernel's pointer, a view does not keep its memory from being freed and used again.
    """
    return tree_map(_view, values)


def _view(x):
    if isinstance(x, torch.device):
        return CPU
    if not (isinstance(x, torch.Tensor) and x.is_cuda):
        return x
    if not x.numel():
        return torch.empty(x.shape, dtype=x.dtype, device=CPU)
    storage = x.untyped_storage()
    same = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    view = torch.empty(0, dtype=x.dtype, device=CPU)
    return view.set_(same, x.storage_offset(), x.shape, x.stride())


def poison(view):
    """Fill it with bytes that read as NaN in every floating type, and as -1 in the others."""
    storage = view.untyped_storage()
    ctypes.memset(storage.data_ptr(), 0xFF, storage.nbytes())


@contextlib.contextmanager
def checks_only():
    """Within this, the driver moves no data for this thread."""
    DRIVER.null_mute_copies(True)
    try:
        yield
    finally:
        DRIVER.null_mute_copies(False)
