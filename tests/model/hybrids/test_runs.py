"""Hybrids on every layout, each held to the curve of one process."""

from functools import cache

import pytest
import torch

from megatron_lite.planning.traffic import traffic
from megatron_lite.tools import convert_checkpoint, generate
from megatron_lite.training.settings.workload import workload_of
from tests.model.hybrids.helpers import DELTA_NET, RECURRENT_SIZES
from tests.model.recipes.helpers import CONTEXT, EXAMPLES, FULL, PIPELINE, SEQUENCE, TENSOR, at
from tests.models import TINY, settings_of
from tests.planning.helpers import count_bytes
from tests.ranks import recorded, train

PACKED = recorded("gpt2_packed")["flags"].replace("--init-from-hf tiny_gpt2 ", "")
PACKED += """ --train-iters 3 --eval-iters 1 --init-method-std 0.2 --hidden-dropout 0.1
    --global-batch-size 4 --position-embedding-type rope"""
MUON = "--optimizer muon --muon-fp32-matmul-prec high"
EXPERTS = "--num-experts 4 --moe-ffn-hidden-size 32"
FULLY_SHARDED = "--use-megatron-fsdp"
PATTERN = f"{PACKED} {RECURRENT_SIZES} --hybrid-layer-pattern"
MODELS = {
    "pattern": f"{PATTERN} MG*|-/G- {MUON} --mamba-proj-bias",
    "experts": f"{PATTERN} MEG*/ME {EXPERTS}",
    "no attention": f"{PATTERN} MGGM",
    "variant": f"""{PACKED} {DELTA_NET} --linear-attention-freq 3 --linear-allow-neg-eigval
        --norm-placement after --linear-norm-placement before --mtp-num-layers 1""",
    "recipes": f"{PATTERN} MG-* "
    + " ".join(
        f"--recipe {EXAMPLES / name}.py"
        for name in ("value_embeddings", "hyper_connections", "unet_skips", "short_convolution")
    ),
}
slow = pytest.mark.slow


@cache
def alone(model):
    return train(MODELS[model]).succeeded()


def assert_same_curve(run, model):
    expected = alone(model)
    assert run.succeeded().losses == pytest.approx(expected.losses, abs=1e-4)
    assert run.figures("grad norm") == pytest.approx(expected.figures("grad norm"), rel=1e-3)
    assert run.evaluations == pytest.approx(expected.evaluations, abs=1e-4)
    assert run.figures("mtp_1 loss") == pytest.approx(expected.figures("mtp_1 loss"), abs=1e-4)


@pytest.mark.parametrize(
    ("model", "layout", "ranks"),
    [
        ("pattern", f"{SEQUENCE} {CONTEXT} {FULL} {FULLY_SHARDED}", 4),
        ("pattern", f"{TENSOR} {PIPELINE} --pipeline-schedule zero-bubble", 4),
        pytest.param("variant", f"{TENSOR} {CONTEXT}", 4, marks=slow),
        pytest.param("variant", f"{PIPELINE} --use-distributed-optimizer", 4, marks=slow),
        pytest.param("experts", f"{SEQUENCE} --expert-model-parallel-size 2", 4, marks=slow),
        pytest.param("no attention", "--context-parallel-size 4", 4, marks=slow),
        pytest.param("recipes", f"{TENSOR} {PIPELINE}", 4, marks=slow),
    ],
)
def test_a_hybrid_gives_one_curve(model, layout, ranks):
    assert_same_curve(train(f"{MODELS[model]} {layout}", ranks), model)


@slow
def test_a_hybrid_compiles():
    run = train(f"{MODELS['no attention']} {SEQUENCE}", 2, compiled=True)
    assert run.stayed_compiled
    assert_same_curve(run, "no attention")


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("--bf16", 0.03), pytest.param("", 1e-4, marks=slow)]
)
def test_a_hybrid_resumes_on_another_layout_without_its_flags(precision, tolerance, tmp_path):
    more = f"{precision} {at(tmp_path)}"
    first = train(f"{MODELS['pattern']} {more} {FULLY_SHARDED} --exit-interval 2", 2).succeeded()
    rest = train(f"{PACKED} {more} {SEQUENCE}", 2).succeeded()
    assert list(rest.losses) == [3]
    assert first.losses | rest.losses == pytest.approx(alone("pattern").losses, abs=tolerance)


@slow
@pytest.mark.parametrize("precision", ["--bf16 --fp8-format hybrid", "--fp16 --loss-scale 256"])
def test_a_hybrid_trains_in_fp8_and_in_fp16(precision):
    run = train(f"{MODELS['pattern']} {precision}").succeeded()
    assert run.losses == pytest.approx(alone("pattern").losses, abs=0.05)
    assert run.losses != alone("pattern").losses


@slow
def test_a_saved_hybrid_generates_and_is_not_exported(tmp_path, capsys):
    train(f"{MODELS['pattern']} --bf16 --save {tmp_path}/run").succeeded()
    load = ["--load", tmp_path / "run"]
    assert generate.main([*load, "--prompt", "the", "--max-new-tokens", 5, "--ignore-eod"]) == 0
    assert len(capsys.readouterr().out.strip()) > len("the")
    assert convert_checkpoint.main([*load, "--to-hf", tmp_path / "hub"]) != 0
    assert "cannot express" in capsys.readouterr().err and not (tmp_path / "hub").exists()


@slow
def test_an_upcycled_hybrid_starts_as_its_dense_model(tmp_path):
    flags = f"{PACKED} {RECURRENT_SIZES} --hidden-dropout 0 --hybrid-layer-pattern"
    train(f"{flags} M-G-/G- --save {tmp_path}/dense").succeeded()
    start = f"--load {tmp_path}/dense --finetune --train-iters 1"
    dense = train(f"{flags} M-G-/G- {start}").succeeded()
    sparse = train(f"{flags} MEG-/GE {start} --num-experts 4 --moe-use-upcycling").succeeded()
    assert sparse.losses == pytest.approx(dense.losses, abs=1e-4)
    assert sparse.figures("mtp_1 loss") == pytest.approx(dense.figures("mtp_1 loss"), abs=1e-4)


@slow
@pytest.mark.parametrize("layout", [SEQUENCE, CONTEXT])
def test_a_hybrid_s_traffic_is_what_the_planner_says(layout):
    flags = f"""{RECURRENT_SIZES} --num-layers 4 --hybrid-layer-pattern MG-M --seq-length 256
        --position-embedding-type none --train-iters 1 {layout}"""
    sent = train(f"{TINY} {flags}", 2, before=count_bytes).succeeded().results[0]
    planned = traffic(workload_of(settings_of(flags, 2), torch.device("cpu")), 0)
    assert sent == pytest.approx(sum(planned.values()), rel=0.05)
