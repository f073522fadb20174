"""python -m tests.cuda.driver [--values] COMMAND ...: run a command against a simulated GPU driver.

It needs a CUDA 13 build of torch, gcc and nm. All of torch's host code is then real: argument
checks, the choice of kernels, autograd's threads, the caching allocator, NCCL's process groups and
streams, graph capture, and Inductor down to Triton's binaries. No time passes on the device.

Every value there reads as 0, so a job of any size is quick. With --values, `simulation/` computes
them on the CPU.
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
    "null_launches": "LaunchKernel|Memset.*Async|[gG]emm|gemv|LtMatmul$",
    "null_waits": "(Stream|Event|Ctx)Synchronize$|cudaMemcpy$",
}
HOOKS = Path(__file__).with_name("hooks")


def is_loaded():
    return hasattr(ctypes.CDLL(None), "null_launches")


def lacks_values():
    """Whether every value on the device reads as 0, here and in the commands that we start."""
    return is_loaded() and not os.environ.get("SIMULATE_VALUES")


def count(name):
    """Of `launches`, the host's `waits`, `collectives`, `urgent_collectives` among those, graphs'
    `captures`, or their `replays`."""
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
        "PYTHONPATH": os.pathsep.join(filter(None, [str(HOOKS), os.environ.get("PYTHONPATH")])),
        "TORCHINDUCTOR_CACHE_DIR": str(cache),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }


def main():
    command = sys.argv[1:]
    if command[0] == "--values":
        os.environ["SIMULATE_VALUES"] = "1"
        del command[0]
    with tempfile.TemporaryDirectory() as folder:
        return subprocess.call(command, env=os.environ | build(folder))


if __name__ == "__main__":
    sys.exit(main())
