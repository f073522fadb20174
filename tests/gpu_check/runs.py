"""The rows of `make gpu-check`. Each is a real command, in a process of its own."""

import importlib.util
import os
import re
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import partial

from tests.cuda.helpers import BF16_MOMENTS
from tests.gpu_check.kernels import KINDS
from tests.ranks import FROM_SEED, GPT2, REFERENCE, ROOT, Run, assert_follows, free_port, recorded

CHECK_SECONDS, BENCHMARK_SECONDS = 400, 600
TENSOR = "--tensor-model-parallel-size 2 --sequence-parallel"
PIPELINE, SHARDED = "--pipeline-model-parallel-size 2", "--use-distributed-optimizer"
EXPERT, FSDP = "--expert-model-parallel-size 2", "--use-megatron-fsdp"
FURTHER = f"""{recorded("deepseek")["flags"]} --mtp-num-layers 1 --moe-expert-capacity-factor 1
    --moe-router-load-balancing-type global_aux_loss --exit-interval 5"""
GUARDS = "--log-straggler --check-weight-hash-across-dp-replicas-interval 5 --log-throughput"
LAYOUTS = {
    "tensor 2": TENSOR,
    "pipeline 2": PIPELINE,
    "interleaved pipeline 2": f"{PIPELINE} --num-layers-per-virtual-pipeline-stage 1",
    "context 2": "--context-parallel-size 2",
    "data 2, no overlap": f"{SHARDED} --no-overlap",
    "sharded gradients": f"{FSDP} --data-parallel-sharding-strategy optim_grads",
    "zero bubble": f"{PIPELINE} --pipeline-schedule zero-bubble",
    "a pipeline's own layout": f"{PIPELINE} --pipeline-model-parallel-layout Et|t*3L",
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


@dataclass(frozen=True)
class Node:
    device: str
    gpus: int
    is_simulated: bool  # then every value on the device reads as 0

    def rounds(self):
        """The rows of a round run at once, since their models are tiny. A benchmark runs alone."""
        follows, over = self.follows, "over nccl" if self.gpus > 1 else "over gloo"
        half = partial(partial, follows, tolerance=0.05)
        yield {
            "gpt2, bf16": half("gpt2", "--bf16"),
            "gpt2_packed, fp32": partial(follows, "gpt2_packed"),
            f"data 2, compiled, {over}": partial(follows, "gpt2", SHARDED, 2),
            **{f"kernel: {kind}": partial(self.kernel, kind) for kind in KINDS},
        }
        yield from self.benchmarks("gpu-124m")
        rows = {
            "gpt2, fp32": partial(follows, "gpt2"),
            "gpt2, fp16": half("gpt2", "--fp16 --loss-scale 1024"),
            "gpt2_packed, bf16": half("gpt2_packed", "--bf16"),
            "llama_blend, fp32": partial(follows, "llama_blend"),
            "llama_blend, bf16": half("llama_blend", "--bf16"),
            "llama_muon, bf16": half("llama_muon", "--bf16 --muon-fp32-matmul-prec medium"),
            f"llama_muon, TF32 iteration, data 2 {over}": partial(
                follows, "llama_muon", f"{SHARDED} --no-compile", 2, tolerance=5e-3
            ),
            "mixtral, fp32": partial(follows, "mixtral"),
            "qwen3_moe, bf16, grouped products": self.grouped,
            f"deepseek, expert 2, compiled, {over}": partial(follows, "deepseek", EXPERT, 2),
            f"qwen3_moe, expert tensor 2 {over}": partial(
                follows, "qwen3_moe", f"{TENSOR} --no-compile", 2
            ),
            "prediction and dropping, beside the CPU": partial(self.beside_the_cpu, FURTHER),
            "attention dropout under recomputation": self.dropout,
            f"fully sharded, compiled, {over}": partial(follows, "gpt2", FSDP, 2),
            f"two sharded instances {over if self.gpus > 3 else 'over gloo'}": partial(
                follows, "gpt2", f"{FSDP} --num-distributed-optimizer-instances 2 --no-compile", 4
            ),
            f"zero bubble in a V, compiled, {over}": partial(
                follows, "gpt2", f"{PIPELINE} --pipeline-schedule zero-bubble-v", 2
            ),
            "gpt2, FP8 by tensor": half("gpt2", "--bf16 --fp8-format hybrid"),
            "llama_blend, FP8 by row": half(
                "llama_blend", "--bf16 --fp8-e4m3 --fp8-recipe rowwise"
            ),
            "gpt2, moments in bf16": partial(follows, "gpt2", BF16_MOMENTS, tolerance=2e-3),
            f"tensor 2, compiled, {over}": partial(follows, "gpt2", TENSOR, 2),
            **{
                f"{label} {over}": partial(follows, "gpt2", f"{flags} --no-compile", 2)
                for label, flags in LAYOUTS.items()
            },
            **{
                f"{name}, one rank with every collective": partial(
                    follows, name, f"--no-compile {sharding}", module=__name__
                )
                for name, sharding in (("gpt2", SHARDED), ("mixtral", FSDP))
            },
            "save, resume on tensor 2, generate": self.resume,
            "guards": partial(follows, "gpt2", f"--no-compile {GUARDS}", 2),
            "a recipe, beside the CPU": partial(
                self.beside_the_cpu, f"{FROM_SEED} --recipe {ROOT}/tests/recipes/every_example.py"
            ),
            "a user's own model": self.own_model,
        }
        if self.gpus >= 8:
            everything = f"{TENSOR} {PIPELINE} {SHARDED}"
            rows[f"tensor, pipeline and data 2 {over}"] = partial(follows, "gpt2", everything, 8)
        yield rows
        yield from self.benchmarks("gpu-700m", "gpu-llama-8b", "gpu-experts")

    def benchmarks(self, *rows):
        if self.is_simulated:  # `make bench-cuda-model` runs the same commands at full size
            rows = ["small"] * ("gpu-124m" in rows)
        for row in rows if self.gpus else ():
            yield {f"speed: {row}": partial(benchmark, row)}

    def train(self, flags, ranks=1, module="pretrain_gpt"):
        launcher = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc_per_node"
        flags += f" --device {self.device}" + " --distributed-backend gloo" * (ranks > self.gpus)
        run = python(f"{f'{launcher} {ranks}' * (ranks > 1)} -m {module} {flags}".split())
        assert run.losses and "without compilation" not in run.stdout, run.stdout
        return run

    def follows(self, name, flags="", ranks=1, tolerance=1e-4, module="pretrain_gpt", first=1):
        run = self.train(f"{recorded(name)['flags']} {flags}", ranks, module)
        if not self.is_simulated:
            assert_follows(run, name, tolerance, range(first, 21))

    def kernel(self, kind):
        python(["-m", "tests.gpu_check.kernels", kind, self.device])

    def dropout(self):
        flags = f"{GPT2} --bf16 --attention-dropout 0.3 --train-iters 4 --eval-iters 0"
        plain, again, without = (
            self.train(f"{flags} {more}")
            for more in ("", "--recompute-granularity full", "--attention-dropout 0")
        )
        assert self.is_simulated or plain.losses != without.losses, "no dropout"
        norms = [run.figures("grad norm")[1] for run in (plain, again)]
        assert abs(norms[0] - norms[1]) < 0.01, f"recomputation drew other masks: {norms}"

    def resume(self):
        with tempfile.TemporaryDirectory() as folder:
            flags = f"--no-compile --save {folder} --load {folder} --async-save"
            self.train(f"{GPT2} {flags} --exit-interval 8")
            self.follows("gpt2", f"{flags} {TENSOR}", 2, first=9)
            text = python([ROOT / "tools/generate.py", "--load", folder, "--prompt", "the"]).stdout
            assert text.startswith("the"), text

    def grouped(self):
        """Rounding changes some choices, so only the loss is held near Megatron's."""
        run, steps = (
            self.train(f"{recorded('qwen3_moe')['flags']} --bf16"),
            recorded("qwen3_moe")["steps"],
        )
        gap = max(abs(run.losses[step["iteration"]] - step["lm_loss"]) for step in steps)
        assert self.is_simulated or gap < 0.05, f"the losses differ by up to {gap}"

    def beside_the_cpu(self, flags):
        ours, cpus = self.train(flags), Node("cpu", 0, False).train(f"{flags} --no-compile")
        gap = max(abs(ours.losses[n] - loss) for n, loss in cpus.losses.items())
        assert self.is_simulated or gap < 1e-3, f"the losses differ by up to {gap}"

    def own_model(self):
        flags = "--data-path a_text_document --vocab-size 384 --steps 21"
        output = python([ROOT / "examples/own_model.py", *flags.split()]).stdout
        first, *_, last = map(float, re.findall(r"loss (\S+),", output))
        assert self.is_simulated or last < first - 0.5, output


def benchmark(row):
    assert importlib.util.find_spec("transformers"), "the peer needs: pip install transformers"
    return python(["-m", "benchmarks.speed", row], BENCHMARK_SECONDS, ROOT).stdout.strip()


def be_a_lone_rank(flags):
    """One rank that issues every collective, though each of its groups has only itself."""
    import torch.distributed as dist

    import pretrain_gpt
    from megatron_lite.runtime import process

    dist.init_process_group("gloo", f"tcp://127.0.0.1:{free_port()}", rank=0, world_size=1)
    process.make_groups = partial(process.make_groups, skip_lone_groups=False)
    pretrain_gpt.main(flags)


if __name__ == "__main__":
    be_a_lone_rank(sys.argv[1:])
