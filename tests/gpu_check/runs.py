"""Qualify a node's GPUs: the reference runs, the layouts, resuming, then the benchmarks.

It needs no network, goes on past a failure, and ends with a table. `--device cpu` rehearses the
checks on a machine with no GPU, and `--only TEXT` runs those whose name has that text.
"""

import argparse
import functools
import importlib.util
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from tests.ranks import GPT2, REFERENCE, ROOT, Run, assert_follows, free_port, recorded

CHECK_SECONDS, BENCHMARK_SECONDS = 150, 300
TENSOR = "--tensor-model-parallel-size 2 --sequence-parallel"
PIPELINE = "--pipeline-model-parallel-size 2"
LAYOUTS = {
    "tensor 2": TENSOR,
    "pipeline 2": PIPELINE,
    "interleaved pipeline 2": f"{PIPELINE} --num-layers-per-virtual-pipeline-stage 1",
    "context 2": "--context-parallel-size 2",
    "data 2": "--use-distributed-optimizer",
    "data 2, no overlap": "--use-distributed-optimizer --no-overlap",
}


def python(words, timeout=CHECK_SECONDS, cwd=REFERENCE):
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    with subprocess.Popen(
        [sys.executable, *words], cwd=cwd, env=environment, text=True, start_new_session=True,
        stdout=subprocess.PIPE, stderr=subprocess.PIPE,
    ) as process:  # fmt: skip
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGTERM)
            raise AssertionError(f"not done after {timeout} seconds") from None
    return Run(stdout, stderr, [process.returncode], []).succeeded()


def checks(device, gpus):
    def train(flags, ranks=1, module="pretrain_gpt"):
        launcher = (
            f"-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc_per_node {ranks}"
        )
        flags = f"{flags} --device {device}" + " --distributed-backend gloo" * (ranks > gpus)
        return python(f"{launcher * (ranks > 1)} -m {module} {flags}".split())

    def follows(name, flags="", ranks=1, tolerance=1e-4, module="pretrain_gpt"):
        run = train(f"{recorded(name)['flags']} {flags}", ranks, module)
        assert_follows(run, name, tolerance)
        assert "without compilation" not in run.stdout, "the compiler failed"

    def dropout():
        flags = f"{GPT2} --bf16 --attention-dropout 0.3 --train-iters 4 --eval-iters 0"
        plain, again = train(flags), train(f"{flags} --recompute-granularity full")
        assert plain.losses != train(f"{flags} --attention-dropout 0").losses, "no dropout"
        norms = [run.figures("grad norm")[1] for run in (plain, again)]
        assert abs(norms[0] - norms[1]) < 0.01, f"recomputation drew other masks: {norms}"

    def resume():
        with tempfile.TemporaryDirectory() as folder:
            flags = f"{GPT2} --no-compile --save {folder} --load {folder} --async-save"
            train(f"{flags} --exit-interval 8")
            assert_follows(train(f"{flags} {TENSOR}", 2), "gpt2", steps=range(9, 21))
            python(f"-m megatron_lite.cli.generate --load {folder} --prompt the".split())

    def own_model():
        flags = "--data-path a_text_document --vocab-size 384 --steps 21"
        losses = re.findall(
            r"loss (\S+),", python([ROOT / "examples/own_model.py", *flags.split()]).stdout
        )
        assert float(losses[-1]) < float(losses[0]) - 0.5, losses

    def guards():
        flags = "--log-straggler --check-weight-hash-across-dp-replicas-interval 5 --log-throughput"
        follows("gpt2", f"--no-compile {flags}", 2)

    for name in ("gpt2", "gpt2_packed", "llama_blend"):
        yield f"{name}, fp32", functools.partial(follows, name)
        yield f"{name}, bf16", functools.partial(follows, name, "--bf16", tolerance=0.05)
    yield (
        "gpt2, fp16",
        functools.partial(follows, "gpt2", "--fp16 --loss-scale 1024", tolerance=0.05),
    )
    yield "attention dropout under recomputation", dropout
    backend = "nccl" if gpus > 1 else "gloo"
    for label, flags in LAYOUTS.items():
        yield (
            f"{label} over {backend}",
            functools.partial(follows, "gpt2", f"{flags} --no-compile", 2),
        )
    yield f"tensor 2, compiled, over {backend}", functools.partial(follows, "gpt2", TENSOR, 2)
    if gpus >= 8:
        everything = f"{TENSOR} {PIPELINE} --use-distributed-optimizer"
        yield (
            "tensor, pipeline and data 2 over nccl",
            functools.partial(follows, "gpt2", everything, 8),
        )
    flags = "--lone-rank --no-compile --use-distributed-optimizer"
    yield (
        "one rank with every collective",
        functools.partial(follows, "gpt2", flags, module="tests.gpu_check"),
    )
    yield "save, resume on tensor 2, generate", resume
    yield "guards", guards
    yield "a user's own model", own_model


def benchmark(row):
    assert importlib.util.find_spec("transformers"), "the peer needs: pip install transformers"
    output = python(["-m", "benchmarks.speed", row], BENCHMARK_SECONDS, ROOT).stdout
    print(output, flush=True)
    ours, theirs = (line[30:40] for line in output.splitlines()[-2:])
    return f"{ours.strip()} tokens/s; the peer {theirs.strip()}"


def attempt(named):
    name, check = named
    start = time.monotonic()
    try:
        outcome, detail = "passed", check() or ""
    except Exception as error:
        print(f"--- {name}\n{str(error)[-3000:]}", flush=True)
        outcome, detail = "FAILED", (str(error).strip() or repr(error)).splitlines()[-1][:70]
    print(f"{outcome}: {name}", flush=True)
    return f"{name:44}{outcome:8}{time.monotonic() - start:5.0f} s  {detail}"


def be_a_lone_rank(flags):
    """One rank that issues every collective, though each of its groups has only itself."""
    import torch.distributed as dist

    import pretrain_gpt
    from megatron_lite.training import process

    dist.init_process_group("gloo", f"tcp://127.0.0.1:{free_port()}", rank=0, world_size=1)
    process.make_groups = functools.partial(process.make_groups, skip_lone_groups=False)
    pretrain_gpt.main(flags)


def main():
    if "--lone-rank" in sys.argv:
        return be_a_lone_rank([word for word in sys.argv[1:] if word != "--lone-rank"])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--only", default="")
    args = parser.parse_args()
    import torch

    gpus = torch.cuda.device_count() if args.device == "cuda" else 0
    if args.device == "cuda" and not gpus:
        return f"error: torch {torch.__version__} sees no GPU; --device cpu rehearses the checks"
    with ThreadPoolExecutor(max(1, min(8, os.cpu_count() // 2))) as pool:  # the models are tiny
        rows = list(pool.map(attempt, [c for c in checks(args.device, gpus) if args.only in c[0]]))
    for row in ("gpu-124m", "gpu-700m") if gpus else ():
        rows += [attempt((row, functools.partial(benchmark, row)))] if args.only in row else []
    name = f"{gpus} x {torch.cuda.get_device_name()}" if gpus else "the CPU"
    print(f"\ntorch {torch.__version__} on {name}", *rows, sep="\n")
    return 1 if not rows or any("FAILED" in row for row in rows) else 0


if __name__ == "__main__":
    sys.exit(main())
