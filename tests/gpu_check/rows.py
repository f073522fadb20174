"""The rows of `make gpu-check`, in the order of its report.

A row is a name and a function of no arguments, which raises if the check fails. It may return text
for the report. A round is a dictionary of rows that run at the same time.
"""

from functools import partial

from tests.gpu_check import checks, speed
from tests.gpu_check.flags import (
    BF16_MOMENTS,
    CONTEXT,
    EXPERT,
    FP8_BY_BLOCK,
    FP8_BY_ROW,
    FP16,
    FSDP,
    GUARDS,
    HYBRID,
    MODERN_PARTS,
    MTP_AND_TOKEN_DROPPING,
    PIPELINE,
    PLAIN_TENSOR,
    PRESET,
    RECIPE,
    SHARDED_OPTIMIZER,
    TENSOR,
)
from tests.gpu_check.kernels import KINDS
from tests.gpu_check.runs import LONE_RANK
from tests.model.helpers import LATENT_EXPERTS
from tests.ranks import recorded

LOW_PRECISION_TOLERANCE = 0.05  # for a loss in bf16, fp16 or FP8
EAGER_LAYOUTS = {
    "tensor 2": TENSOR,
    "tensor 2, no sequence parallelism": f"{PLAIN_TENSOR} {GUARDS}",
    "pipeline 2": PIPELINE,
    "interleaved pipeline 2": f"{PIPELINE} --num-layers-per-virtual-pipeline-stage 1",
    "context 2": CONTEXT,
    "data 2, no overlap": f"{SHARDED_OPTIMIZER} --no-overlap",
    "sharded gradients": f"{FSDP} --data-parallel-sharding-strategy optim_grads",
    "zero bubble": f"{PIPELINE} --pipeline-schedule zero-bubble",
    "a pipeline's own layout": f"{PIPELINE} --pipeline-model-parallel-layout Et|t*3L",
}


def rounds(node):
    """Yield a node's rounds. Checks share one, since their models are tiny. A timing runs alone."""
    yield _most_telling(node)
    yield from _first_timings(node)
    yield {
        **_reference_models(node),
        **_experts_in_bf16(node),
        **_wide_norms_and_graphs(node),
        **_model_parts(node),
        **_fsdp_and_zero_bubble(node),
        **_fp8_and_bf16_moments(node),
        **_gpt2_layouts(node),
        **_lone_ranks(node),
        **_features(node),
        **_loaded_models(node),
        **_eight_gpus(node),
    }
    yield from _last_timings(node)


def _over(node, ranks=2):
    """The words in a row's name that say which backend joins its ranks."""
    return "over nccl" if node.has_gpus_for(ranks) else "over gloo"


def _follows(node, reference, flags="", **options):
    """The function of a row that compares a run with one of Megatron's."""
    return partial(checks.follows, node, reference, flags, **options)


def _follows_roughly(node, reference, flags):
    """The function of a row that compares a run in low precision with one of Megatron's."""
    return _follows(node, reference, flags, tolerance=LOW_PRECISION_TOLERANCE)


def _beside_the_cpu(node, flags, **options):
    """The function of a row that compares a run with the same run on the CPU."""
    return partial(checks.beside_the_cpu, node, flags, **options)


def _most_telling(node):
    rows = {
        "gpt2, bf16": _follows_roughly(node, "gpt2", "--bf16"),
        "gpt2_packed, fp32": _follows(node, "gpt2_packed"),
        "graphs, with dropout and documents": partial(
            checks.graphs, node, "--reset-attention-mask"
        ),
        f"data 2, compiled, {_over(node)}": _follows(node, "gpt2", SHARDED_OPTIMIZER, ranks=2),
    }
    for kind in KINDS:
        rows[f"kernel: {kind}"] = partial(checks.kernel, node, kind)
    return rows


def _reference_models(node):
    return {
        "gpt2, fp32": _follows(node, "gpt2"),
        "gpt2, fp16": _follows_roughly(node, "gpt2", FP16),
        "gpt2_packed, bf16": _follows_roughly(node, "gpt2_packed", "--bf16"),
        "llama_blend, fp32": _follows(node, "llama_blend"),
        "llama_blend, bf16": _follows_roughly(node, "llama_blend", "--bf16"),
        "llama_muon, bf16": _follows_roughly(
            node, "llama_muon", "--bf16 --muon-fp32-matmul-prec medium"
        ),
        f"llama_muon, TF32 iteration, data 2 {_over(node)}": _follows(
            node, "llama_muon", f"{SHARDED_OPTIMIZER} --no-compile", ranks=2, tolerance=5e-3
        ),
        "mixtral, fp32": _follows(node, "mixtral"),
    }


def _experts_in_bf16(node):
    check = partial(checks.experts_in_bf16, node)
    return {
        "qwen3_moe, bf16, grouped products": check,
        f"qwen3_moe, bf16, expert 2 {_over(node)}": partial(check, EXPERT, ranks=2),
        "qwen3_moe, FP8 experts": partial(check, FP8_BY_ROW),
    }


def _wide_norms_and_graphs(node):
    over = _over(node)
    return {
        f"wide norms stay equal on tensor 2 {over}": partial(checks.wide_norms, node),
        f"graphs, sharded optimizer {over}": partial(
            checks.graphs, node, f"{SHARDED_OPTIMIZER} --no-compile", ranks=2
        ),
        "graphs, FP8 experts": partial(checks.graphs_of_experts, node),
        f"graphs, pipeline 2 {over}": partial(
            checks.graphs, node, f"{PIPELINE} --no-compile", ranks=2
        ),
    }


def _model_parts(node):
    over = _over(node)
    return {
        f"deepseek, expert 2, compiled, {over}": _follows(node, "deepseek", EXPERT, ranks=2),
        f"qwen3_moe, expert tensor 2 {over}": _follows(
            node, "qwen3_moe", f"{TENSOR} --no-compile", ranks=2
        ),
        "prediction and dropping, beside the CPU": _beside_the_cpu(node, MTP_AND_TOKEN_DROPPING),
        "sinks, gates, latent experts and QK-Clip, beside the CPU": _beside_the_cpu(
            node, f"{MODERN_PARTS} {LATENT_EXPERTS}"
        ),
        f"one query group on tensor 2 {over}, beside the CPU": _beside_the_cpu(
            node, f"{MODERN_PARTS} {TENSOR} --no-compile", ranks=2
        ),
        "attention dropout under recomputation": partial(checks.dropout_under_recomputation, node),
    }


def _fsdp_and_zero_bubble(node):
    return {
        f"fully sharded, compiled, {_over(node)}": _follows(node, "gpt2", FSDP, ranks=2),
        f"two sharded instances {_over(node, ranks=4)}": _follows(
            node, "gpt2", f"{FSDP} --num-distributed-optimizer-instances 2 --no-compile", ranks=4
        ),
        f"zero bubble in a V, compiled, {_over(node)}": _follows(
            node, "gpt2", f"{PIPELINE} --pipeline-schedule zero-bubble-v", ranks=2
        ),
    }


def _fp8_and_bf16_moments(node):
    return {
        "gpt2, FP8 by tensor": _follows_roughly(node, "gpt2", "--bf16 --fp8-format hybrid"),
        "llama_blend, FP8 by row": _follows_roughly(node, "llama_blend", f"--bf16 {FP8_BY_ROW}"),
        "gpt2, FP8 by block": _follows_roughly(node, "gpt2", f"--bf16 {FP8_BY_BLOCK}"),
        "gpt2, moments in bf16": _follows(node, "gpt2", BF16_MOMENTS, tolerance=2e-3),
    }


def _gpt2_layouts(node):
    over = _over(node)
    rows = {f"tensor 2, compiled, {over}": _follows(node, "gpt2", TENSOR, ranks=2)}
    for label, layout in EAGER_LAYOUTS.items():
        rows[f"{label} {over}"] = _follows(node, "gpt2", f"{layout} --no-compile", ranks=2)
    return rows


def _lone_ranks(node):
    """Rows that reach NCCL even on a node with one GPU."""
    return {
        "gpt2, one rank with every collective": _follows(
            node, "gpt2", f"--no-compile {SHARDED_OPTIMIZER}", module=LONE_RANK
        ),
        "mixtral, one rank with every collective": _follows(
            node, "mixtral", f"--no-compile {FSDP}", module=LONE_RANK
        ),
    }


def _features(node):
    return {
        "save, resume on tensor 2, generate": partial(checks.resume_and_generate, node),
        "guards": _follows(node, "gpt2", f"--no-compile {GUARDS}", ranks=2),
        "a recipe, beside the CPU": _beside_the_cpu(node, RECIPE),
        "a hybrid with documents, beside the CPU": _beside_the_cpu(node, HYBRID),
        "a hybrid in bf16, beside the CPU": _beside_the_cpu(
            node, f"{HYBRID} --bf16", tolerance=LOW_PRECISION_TOLERANCE
        ),
        "a user's own model": partial(checks.own_model, node),
        "a teacher, beside the CPU": partial(checks.distillation, node),
        "the preset, beside the CPU": _beside_the_cpu(node, PRESET, tolerance=0.01),
        "a deterministic run resumes bit for bit": partial(checks.exact_resume, node),
    }


def _loaded_models(node):
    models = {"gpt2": recorded("gpt2")["flags"]}
    # A loaded model loops over the experts that have tokens, which takes values to know.
    if node.has_values:
        models["qwen3_moe"] = recorded("qwen3_moe")["flags"]
        models["deepseek"] = recorded("deepseek")["flags"]
    models["a hybrid"] = HYBRID
    return {
        f"{name} loaded, beside the CPU": partial(checks.loaded_model, node, flags)
        for name, flags in models.items()
    }


def _eight_gpus(node):
    if not node.has_gpus_for(8):
        return {}
    layout = f"{TENSOR} {PIPELINE} {SHARDED_OPTIMIZER}"
    return {"tensor, pipeline and data 2 over nccl": _follows(node, "gpt2", layout, ranks=8)}


def _first_timings(node):
    if node.has_real_gpus:
        yield _benchmark("gpu-124m")
    elif node.gpus and node.lacks_values:
        yield _benchmark("small")  # `make bench-cuda-model` runs the same commands at full size


def _last_timings(node):
    if node.has_real_gpus:
        for name in ("gpu-700m", "gpu-llama-8b", "gpu-llama-8b-fp8", "gpu-experts"):
            yield _benchmark(name)
    simulates_values = node.is_simulated and node.has_values
    if node.has_gpus_for(2) and not simulates_values:
        yield {f"speed: {speed.MAX_CONNECTIONS}": partial(speed.max_connections, node)}


def _benchmark(name):
    """A round whose only row is this benchmark."""
    return {f"speed: {name}": partial(speed.benchmark, name)}
