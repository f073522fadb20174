"""python -m tests.cuda.driver COMMAND ...: run a command against a GPU driver that does nothing.

It needs a CUDA 13 build of torch, gcc and nm. All of torch's host code is then real: argument
checks, the choice of kernels, autograd's threads, the caching allocator, NCCL's process groups and
streams, and Inductor down to Triton's binaries. No value is computed, and no time passes on the
device. cuDNN is not imitated, so attention is sent to flash first.
"""

import ctypes
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

SITE = Path(sysconfig.get_path("purelib"))
HEADERS = [SITE / "nvidia/cu13/include", SITE / "triton/backends/nvidia/include"]
LEFT_REAL = "GetError|(nccl|cublas.*)Get(Version|LastError)"
COUNTED = {
    "null_launches": "LaunchKernel|Memset.*Async|[gG]emm|gemv|LtMatmul$|nccl(Send|Recv|AlltoAll)$",
    "null_waits": "(Stream|Device|Event|Ctx)Synchronize$|cudaMemcpy$",
}


def is_loaded():
    return hasattr(ctypes.CDLL(None), "null_launches")


def count(name):
    """Of `launches`, the host's `waits`, `collectives`, or `urgent_collectives` among those."""
    return ctypes.c_long.in_dll(ctypes.CDLL(None), f"null_{name}").value


def gathers_in_flight():
    """The all-gathers that a kernel launched now would not have to wait for."""
    return ctypes.CDLL(None).null_gathers_in_flight()


def build(folder):
    """Returns the variables that load it."""
    libraries = [
        SITE / f"torch/lib/lib{name}.so" for name in ("c10_cuda", "torch_cuda", "torch_python")
    ]
    if not all(path.exists() for path in libraries + HEADERS):
        sys.exit(f"error: {sys.executable} has no CUDA 13 build of torch; see `make test-cuda`")
    undefined = subprocess.check_output(["nm", "-D", "--undefined-only", *libraries], text=True)
    names = set(
        re.findall(r" U ((?:__)?cudaLaunchKernel|(?:cuda|cublas|nccl)[A-Z]\w+)\b", undefined)
    )
    names |= set(re.findall(r"\bcu[A-Z]\w+", (HEADERS[0] / "cuda.h").read_text()))
    lines = [f"extern _Atomic long {', '.join(COUNTED)};"]
    for name in sorted(names):
        if not re.search(LEFT_REAL, name):
            body = "".join(f"{n}++; " for n, calls in COUNTED.items() if re.search(calls, name))
            lines.append(f"__attribute__((weak)) long {name}() {{ {body}return 0; }}")
    stubs, library = Path(folder, "stubs.c"), Path(folder, "libcuda.so.1")
    stubs.write_text("\n".join(lines))
    subprocess.check_call(
        ["gcc", "-shared", "-fPIC", "-w", *(f"-I{path}" for path in HEADERS),
         "-Wl,-soname,libcuda.so.1", "-o", library, Path(__file__).with_suffix(".c"), stubs]
    )  # fmt: skip
    # Kernels that were tuned against this driver must never reach a cache that a real GPU reads.
    cache = os.environ.get("SIMULATION_CACHE", Path(sys.prefix, "simulation-cache"))
    return {
        "LD_PRELOAD": str(library),
        "TRITON_LIBCUDA_PATH": str(folder),
        "TORCH_CUDNN_SDPA_DEPRIORITIZED": "1",
        "TORCHINDUCTOR_CACHE_DIR": str(cache),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }


def main():
    with tempfile.TemporaryDirectory() as folder:
        return subprocess.call(sys.argv[1:], env=os.environ | build(folder))


if __name__ == "__main__":
    sys.exit(main())
