"""The rows of `make gpu-check`. Each is a real command, in a process of its own."""

import importlib.util
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import partial

from benchmarks.measure import launcher
from benchmarks.rows import ROWS
from tests.gpu_check.kernels import KINDS
from tests.model.helpers import CLAMPED, GATED_SINKS, LATENT_EXPERTS, ONE_GROUP
from tests.model.hybrids.helpers import RECURRENT_SIZES
from tests.ranks import FROM_SEED, GPT2, REFERENCE, ROOT, Run, assert_follows, free_port, recorded

CHECK_SECONDS, BENCHMARK_SECONDS = 400, 600
TENSOR = "--tensor-model-parallel-size 2 --sequence-parallel"
PLAIN_TENSOR = "--tensor-model-parallel-size 2"
QUEUES = "CUDA_DEVICE_MAX_CONNECTIONS"
PIPELINE, SHARDED = "--pipeline-model-parallel-size 2", "--use-distributed-optimizer"
EXPERT, FSDP = "--expert-model-parallel-size 2", "--use-megatron-fsdp"
FURTHER = f"""{recorded("deepseek")["flags"]} --mtp-num-layers 1 --moe-expert-capacity-factor 1
    --moe-router-load-balancing-type global_aux_loss --exit-interval 5"""
HYBRID = f"{FROM_SEED} {RECURRENT_SIZES} --hybrid-layer-pattern MG*- --reset-attention-mask"
PARTS = f"""{FROM_SEED} {GATED_SINKS} {CLAMPED} {ONE_GROUP} --qk-clip --qk-clip-threshold 0.05
    --exit-interval 5"""
PRESET = """--preset fast --num-layers 2 --seq-length 64 --global-batch-size 4 --train-iters 100
    --data-path a_text_document --vocab-file vocab.json --merge-file merges.txt --split 9,1,0
    --muon-fp32-matmul-prec high --eval-iters 0 --log-interval 1 --exit-interval 8"""
BF16_MOMENTS = "--use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16"
GUARDS = "--log-straggler --check-weight-hash-across-dp-replicas-interval 5 --log-throughput"
LAYOUTS = {
    "tensor 2": TENSOR,
    "tensor 2, no sequence parallelism": f"{PLAIN_TENSOR} {GUARDS}",
    "pipeline 2": PIPELINE,
    "interleaved pipeline 2": f"{PIPELINE} --num-layers-per-virtual-pipeline-stage 1",
    "context 2": "--context-parallel-size 2",
    "data 2, no overlap": f"{SHARDED} --no-overlap",
    "sharded gradients": f"{FSDP} --data-parallel-sharding-strategy optim_grads",
    "zero bubble": f"{PIPELINE} --pipeline-schedule zero-bubble",
    "a pipeline's own layout": f"{PIPELINE} --pipeline-model-parallel-layout Et|t*3L",
}


def python(words, timeout=CHECK_SECONDS, cwd=REFERENCE, variables=None):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, **(variables or {})}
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
    is_simulated: bool = False
    lacks_values: bool = False  # every value on the simulated device reads as 0

    def rounds(self):
        """The rows of a round run at once, since their models are tiny. A benchmark runs alone."""
        follows, over = self.follows, "over nccl" if self.gpus > 1 else "over gloo"
        half = partial(partial, follows, tolerance=0.05)
        yield {
            "gpt2, bf16": half("gpt2", "--bf16"),
            "gpt2_packed, fp32": partial(follows, "gpt2_packed"),
            "graphs, with dropout and documents": partial(self.graphs, "--reset-attention-mask"),
            f"data 2, compiled, {over}": partial(follows, "gpt2", SHARDED, 2),
            **{f"kernel: {kind}": partial(self.kernel, kind) for kind in KINDS},
        }
        yield from self.benchmarks("gpu-124m")
        # A loaded model loops over the experts that have tokens, which takes values to know.
        loaded_models = ["gpt2"] if self.lacks_values else ["gpt2", "qwen3_moe", "deepseek"]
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
            f"qwen3_moe, bf16, expert 2 {over}": partial(self.grouped, EXPERT, 2),
            "qwen3_moe, FP8 experts": partial(self.grouped, "--fp8-e4m3 --fp8-recipe rowwise"),
            f"wide norms stay equal on tensor 2 {over}": self.wide_norms,
            f"graphs, sharded optimizer {over}": partial(self.graphs, f"{SHARDED} --no-compile", 2),
            "graphs, FP8 experts": self.graphs_of_experts,
            f"graphs, pipeline 2 {over}": partial(self.graphs, f"{PIPELINE} --no-compile", 2),
            f"deepseek, expert 2, compiled, {over}": partial(follows, "deepseek", EXPERT, 2),
            f"qwen3_moe, expert tensor 2 {over}": partial(
                follows, "qwen3_moe", f"{TENSOR} --no-compile", 2
            ),
            "prediction and dropping, beside the CPU": partial(self.beside_the_cpu, FURTHER),
            "sinks, gates, latent experts and QK-Clip, beside the CPU": partial(
                self.beside_the_cpu, f"{PARTS} {LATENT_EXPERTS}"
            ),
            f"one query group on tensor 2 {over}, beside the CPU": partial(
                self.beside_the_cpu, f"{PARTS} {TENSOR} --no-compile", 2
            ),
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
            "gpt2, FP8 by block": half("gpt2", "--bf16 --fp8-e4m3 --fp8-recipe blockwise"),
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
                self.beside_the_cpu,
                f"{FROM_SEED} --recipe {ROOT}/tests/model/recipes/every_example.py",
            ),
            "a hybrid with documents, beside the CPU": partial(self.beside_the_cpu, HYBRID),
            "a hybrid in bf16, beside the CPU": partial(
                self.beside_the_cpu, f"{HYBRID} --bf16", tolerance=0.05
            ),
            "a user's own model": self.own_model,
            "a teacher, beside the CPU": self.teacher,
            "the preset, beside the CPU": partial(self.beside_the_cpu, PRESET, tolerance=0.01),
            "a deterministic run resumes bit for bit": self.exact_resume,
            **{
                f"{name} loaded, beside the CPU": partial(self.inference, recorded(name)["flags"])
                for name in loaded_models
            },
            "a hybrid loaded, beside the CPU": partial(self.inference, HYBRID),
        }
        if self.gpus >= 8:
            everything = f"{TENSOR} {PIPELINE} {SHARDED}"
            rows[f"tensor, pipeline and data 2 {over}"] = partial(follows, "gpt2", everything, 8)
        yield rows
        yield from self.benchmarks("gpu-700m", "gpu-llama-8b", "gpu-llama-8b-fp8", "gpu-experts")
        if self.gpus > 1 and self.is_simulated == self.lacks_values:
            yield {f"speed: {QUEUES}": self.queues}

    def benchmarks(self, *rows):
        if self.is_simulated:  # `make bench-cuda-model` runs the same commands at full size
            rows = ["small"] if "gpu-124m" in rows and self.lacks_values else []
        for row in rows if self.gpus else ():
            yield {f"speed: {row}": partial(benchmark, row)}

    def train(self, flags, ranks=1, module="pretrain_gpt", variables=None):
        flags += f" --device {self.device}" + " --distributed-backend gloo" * (ranks > self.gpus)
        flags += " --no-save"  # or the run would leave its weights in the checkout
        if "--no-compile" not in flags:
            flags += " --force-compile"  # which a short run on CPUs needs
        words = [*launcher(ranks), "-m", module, *flags.split()]
        run = python(words, variables=variables)
        assert run.losses and "without compilation" not in run.stdout, run.stdout
        assert "going on without" not in run.stdout, run.stdout
        return run

    def follows(self, name, flags="", ranks=1, tolerance=1e-4, module="pretrain_gpt", first=1):
        run = self.train(f"{recorded(name)['flags']} {flags}", ranks, module)
        if not self.lacks_values:
            assert_follows(run, name, tolerance, range(first, 21))

    def kernel(self, kind):
        python(["-m", "tests.gpu_check.kernels", kind, self.device])

    def dropout(self):
        flags = f"{GPT2} --bf16 --attention-dropout 0.3 --train-iters 4 --eval-iters 0"
        plain, again, without = (
            self.train(f"{flags} {more}")
            for more in ("", "--recompute-granularity full", "--attention-dropout 0")
        )
        assert self.lacks_values or plain.losses != without.losses, "no dropout"
        norms = [run.figures("grad norm")[1] for run in (plain, again)]
        assert abs(norms[0] - norms[1]) < 0.01, f"recomputation drew other masks: {norms}"

    def graphs(self, flags, ranks=1):
        """Other dropout masks would move these losses ten times as far as rounding does."""
        flags = f"{GPT2} --fp16 --loss-scale 1024 --exit-interval 12 {flags}"
        flags += " --attention-dropout 0.5 --hidden-dropout 0.1"
        replayed = self.train(flags, ranks)
        plain = self.train(f"{flags} --cuda-graph-impl none", ranks)
        assert ranks > self.gpus or "CUDA graphs: captured" in replayed.stdout, replayed.stdout
        gap = max(abs(replayed.losses[n] - loss) for n, loss in plain.losses.items())
        assert gap < 2e-3, f"the losses differ by up to {gap}"

    def graphs_of_experts(self):
        """Rounding changes some choices, so the run's own check of its first replay must do."""
        run = self.train(f"{recorded('mixtral')['flags']} --bf16 --fp8-e4m3 --exit-interval 4")
        assert not self.gpus or "CUDA graphs: captured" in run.stdout, run.stdout

    def wide_norms(self):
        """At this width, each rank's compiler chooses between two kernels by timing them."""
        width = 64 if self.is_simulated or not self.gpus else 4096
        flags = (
            f"{FROM_SEED} {PLAIN_TENSOR} --hidden-size {width} --num-layers 1 --lr 1e-4 --min-lr 0"
        )
        checked = "--check-weight-hash-across-dp-replicas-interval 5"
        self.train(f"{flags} --bf16 --normalization RMSNorm --num-attention-heads 32 {checked}", 2)

    def queues(self):
        """A step's time on two GPUs, with one queue as in Megatron's scripts, and with eight."""
        row, lines = ROWS["small" if self.is_simulated else "gpu-124m"], []
        for label, flags, data_ranks in (("data 2", SHARDED, 2), ("tensor 2", TENSOR, 1)):
            flags = f"{' '.join(row.flags(data_ranks))} {flags} --bf16 --train-iters 12"
            flags += " --no-compile" if self.is_simulated else ""
            for queues in ("1", "8"):
                run = self.train(flags, 2, variables={QUEUES: queues})
                times = run.figures("elapsed time per iteration (ms)").values()
                lines.append(f"{label}, {QUEUES}={queues}: {statistics.median(times):.1f} ms")
        return "\n".join(lines)

    def resume(self):
        with tempfile.TemporaryDirectory() as folder:
            flags = f"--no-compile --save {folder} --load {folder} --async-save"
            self.train(f"{GPT2} {flags} --exit-interval 8")
            self.follows("gpt2", f"{flags} {TENSOR}", 2, first=9)
            text = python([ROOT / "tools/generate.py", "--load", folder, "--prompt", "the"]).stdout
            assert text.startswith("the"), text

    def grouped(self, flags="", ranks=1):
        """Rounding changes some choices, so only the loss is held near Megatron's."""
        run, steps = (
            self.train(f"{recorded('qwen3_moe')['flags']} --bf16 {flags}", ranks),
            recorded("qwen3_moe")["steps"],
        )
        gap = max(abs(run.losses[step["iteration"]] - step["lm_loss"]) for step in steps)
        assert self.lacks_values or gap < 0.05, f"the losses differ by up to {gap}"

    def beside_the_cpu(self, flags, ranks=1, tolerance=1e-3):
        ours = self.train(flags, ranks)
        cpus = Node("cpu", 0).train(f"{flags} --no-compile", ranks)
        gap = max(abs(ours.losses[n] - loss) for n, loss in cpus.losses.items())
        assert self.lacks_values or gap < tolerance, f"the losses differ by up to {gap}"

    def teacher(self):
        with tempfile.TemporaryDirectory() as folder:
            Node("cpu", 0).train(f"{GPT2} --no-compile --save {folder}")
            self.beside_the_cpu(f"{FROM_SEED} --teacher {folder}")

    def exact_resume(self):
        flags = f"{GPT2} --bf16 --deterministic-mode --hidden-dropout 0.1 --attention-dropout 0.1"
        whole = self.train(flags)
        with tempfile.TemporaryDirectory() as folder:
            flags += f" --save {folder} --load {folder} --exit-interval 10"
            first_half = self.train(flags)
            second_half = self.train(flags)
        assert first_half.losses | second_half.losses == whole.losses

    def inference(self, flags):
        with tempfile.TemporaryDirectory() as folder:
            Node("cpu", 0).train(f"{flags} --no-compile --exit-interval 2 --save {folder}")
            python(["-m", "tests.gpu_check.inference", self.device, folder])
            gap = abs(scored_loss(folder, self.device) - scored_loss(folder, "cpu"))
            assert self.lacks_values or gap < 1e-3, f"the scores differ by {gap}"

    def own_model(self):
        flags = "--data-path a_text_document --vocab-size 384 --steps 21"
        output = python([ROOT / "examples/own_model.py", *flags.split()]).stdout
        first, *_, last = map(float, re.findall(r"loss (\S+),", output))
        assert self.lacks_values or last < first - 0.5, output


def scored_loss(folder, device):
    flags = f"--load {folder} --data-path b_text_document --max-tokens 2000 --device {device}"
    output = python([ROOT / "tools/evaluate.py", *flags.split()]).stdout
    return float(re.findall(r"loss\W+([\d.]+)", output)[0])


def benchmark(row):
    assert importlib.util.find_spec("transformers"), "the peer needs: pip install transformers"
    return python(["-m", "benchmarks.speed", row], BENCHMARK_SECONDS, ROOT).stdout.strip()


def be_a_lone_rank(flags):
    """One rank that issues every collective, though each of its groups has only itself."""
    import torch.distributed as dist

    import pretrain_gpt
    from megatron_lite.runtime import process
    from tests.faults import replace

    dist.init_process_group("gloo", f"tcp://127.0.0.1:{free_port()}", rank=0, world_size=1)
    replace(process, "make_groups", partial(process.make_groups, skip_lone_groups=False))
    pretrain_gpt.main(flags)


if __name__ == "__main__":
    be_a_lone_rank(sys.argv[1:])
