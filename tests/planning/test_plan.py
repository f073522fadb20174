"""Dry runs and tools/plan.py: the estimated bubble, traffic and time, and the search."""

import json
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.parallel.pipeline.schedule import SCHEDULES, pass_times
from megatron_lite.planning import search
from megatron_lite.planning.compute import flops_per_token
from megatron_lite.planning.hardware import Hardware
from megatron_lite.planning.timing import bubble, least_bubble, step_seconds
from megatron_lite.planning.traffic import traffic
from megatron_lite.tools import plan
from megatron_lite.training.settings.workload import workload_of
from tests.arguments.helpers import published_scripts
from tests.models import TINY, settings_of
from tests.planning.helpers import count_bytes
from tests.ranks import REFERENCE, train

LLAMA_8B = """--num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32
    --group-query-attention --num-query-groups 8 --seq-length 8192 --swiglu --bf16
    --normalization RMSNorm --position-embedding-type rope --disable-bias-linear --hidden-dropout 0
    --untie-embeddings-and-output-weights --vocab-size 128256 --global-batch-size 128
    --tokenizer-type HuggingFaceTokenizer --tokenizer-model ./absent"""


@pytest.mark.parametrize("script", published_scripts("public", "recent"))
def test_a_published_script_passes_a_dry_run_unchanged(script, tmp_path):
    script = json.loads(script.read_text())
    flags = f"{script['flags']} --dry-run --world-size {script['world_size']}"
    run = train(flags, cwd=tmp_path, environment={"HF_HUB_OFFLINE": 1}).succeeded()
    assert "the flags are valid" in run.stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("script", published_scripts("public"))
def test_a_published_script_trains_with_smaller_sizes_appended(script, tmp_path):
    flags = json.loads(script.read_text())["flags"]
    paths = {"DATA": "a_text_document", "VOCAB": "vocab.json", "MERGES": "merges.txt"}
    flags = flags.replace("--load LOAD", "--load SAVE")  # as in the scripts: one folder for both
    flags = " ".join(str(REFERENCE / paths[w]) if w in paths else w for w in flags.split())
    if "TOKENIZER" in flags or "NullTokenizer" in flags:
        flags += " --tokenizer-type NullTokenizer --vocab-size 383"
    flags += """ --num-layers 2 --hidden-size 64 --ffn-hidden-size 64 --num-attention-heads 8
        --kv-channels 8 --seq-length 16 --micro-batch-size 1 --global-batch-size 2 --log-interval 1
        --tensor-model-parallel-size 1 --pipeline-model-parallel-size 1 --exit-interval 3
        --initial-loss-scale 256"""
    if "--train-samples" in flags and "--mock-data" not in flags:
        flags += " --train-samples 1000"
    offline = {"WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false"}
    run = train(flags, cwd=tmp_path, environment=offline).succeeded()
    assert list(run.losses) == list(run.figures("grad norm")) == [1, 2, 3]


def test_a_dry_run_needs_no_data_or_tokenizer_and_says_what_it_assumed(tmp_path):
    flags = """--num-layers 24 --hidden-size 1024 --num-attention-heads 16 --seq-length 1024
        --lr 1e-4 --micro-batch-size 4 --global-batch-size 64 --train-iters 1000 --data-path absent
        --vocab-file absent --merge-file absent --pipeline-model-parallel-size 2 --dry-run"""
    output = train(f"{flags} --world-size 8", cwd=tmp_path).succeeded().stdout
    for words in (
        "354,823,168 parameters",
        "65,536,000 tokens",
        "bubble: 25.0%",
        "50257 tokens are assumed",
    ):
        assert words in output
    train(f"{flags} --world-size 6", cwd=tmp_path).refused("--global-batch-size 64", "use 60 or 72")


@given(st.integers(2, 6), st.integers(1, 3), st.integers(1, 40), st.sampled_from([*SCHEDULES]))
def test_the_estimated_bubble_is_the_schedules(stages, chunks, microbatches, schedule):
    chunks = 2 if schedule == "zero-bubble-v" else chunks
    flags = f"""--num-layers 18 --pipeline-model-parallel-size {stages} --micro-batch-size 1
        --num-virtual-stages-per-pipeline-rank {chunks} --global-batch-size {microbatches}
        --pipeline-schedule {schedule}"""
    work = workload_of(settings_of(flags, stages), torch.device("cpu"))
    whole = max(pass_times(work.pipeline).values())
    assert bubble(work) == pytest.approx(whole / (3 * chunks * microbatches) - 1)
    assert bubble(work) >= least_bubble(work.pipeline) - 1e-9


@pytest.mark.parametrize(
    "flags",
    [
        "--tensor-model-parallel-size 2",
        "--tensor-model-parallel-size 2 --sequence-parallel",
        "--tensor-model-parallel-size 2 --group-query-attention --num-attention-heads 2 "
        "--value-embedding-freq 1",
        "--context-parallel-size 2 --use-distributed-optimizer --bf16",
        "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1",
        "--pipeline-model-parallel-size 2 --pipeline-schedule zero-bubble-v",
        "--use-megatron-fsdp",
        "--use-distributed-optimizer --num-distributed-optimizer-instances 2",
    ],
)
def test_the_estimated_traffic_is_what_ranks_send(flags):
    flags += " --num-layers 4 --seq-length 64 --global-batch-size 16 --train-iters 2"
    estimate = sum(traffic(workload_of(settings_of(flags, 2), torch.device("cpu")), 0).values())
    measured = train(f"{TINY} {flags}", 2, before=count_bytes).succeeded().results[0] / 2
    assert estimate == pytest.approx(measured, rel=0.05)


def test_the_first_planned_layout_fits_and_passes_a_dry_run(capsys):
    assert plan.main(f"{LLAMA_8B} --world-size 16 --gpu-memory-gb 40".split()) == 0
    output = capsys.readouterr().out
    rows = [row.split() for row in re.findall(r"^ +\d+ +\d+ +\d+ .*%.*", output, re.MULTILINE)]
    assert "8,030,261,248 parameters" in output and "its pipeline" in output
    assert len(rows) > 1 and all(float(row[6]) <= 36 for row in rows)
    flags = re.search(r"flags of the first:\n(.*)", output)[1]
    dry_run = "--lr 1 --train-iters 1 --device auto --dry-run --world-size 16"
    run = train(f"{LLAMA_8B} {flags} {dry_run}", compiled=True)
    assert f": {rows[0][6]} GB = weights" in run.succeeded().stdout


def test_the_search_finds_the_quickest_of_all_variants():
    work = workload_of(
        settings_of(f"{LLAMA_8B} --num-layers 16 --micro-batch-size 1 --dry-run"),
        torch.device("cuda"),
    )
    hardware = Hardware(gpu_memory_gb=24, gpus_per_node=4)
    seconds_by_split = {}
    for split in search._splits(work, 8, 4):
        for variant in search._variants(split, hardware):
            if variant.fullest_stage().memory.total <= search.USABLE_SHARE * 24e9:
                seconds = step_seconds(variant, hardware)
                seconds_by_split.setdefault(split.layout, []).append(seconds)
    found = [each.seconds for each in search.search(work, 8, hardware)]
    assert len(found) > 5 and found == sorted(map(min, seconds_by_split.values()))


def test_recomputation_is_not_chosen_where_memory_is_to_spare(capsys):
    flags = """--num-layers 24 --hidden-size 1024 --num-attention-heads 16 --seq-length 1024 --bf16
        --vocab-size 50257 --global-batch-size 32 --world-size 16 --gpu-memory-gb 80
        --network-gb-per-s 3 --node-gb-per-s 12"""
    assert plan.main(flags.split()) == 0
    assert " full " not in capsys.readouterr().out


def test_the_step_time_follows_the_assumed_rate(capsys):
    flags = f"{LLAMA_8B} --num-layers 2 --world-size 1 --gpu-memory-gb 80 --gpu-tflops 100"
    assert plan.main(f"{flags} --train-iters 3600".split()) == 0
    output = capsys.readouterr().out
    settings = settings_of(f"{LLAMA_8B} --num-layers 2 --dry-run")
    seconds = flops_per_token(settings.architecture, 8192) * 128 * 8192 / 100e12
    assert f" {seconds:.3g}  {seconds:9.0f} " in output and "sustains 100 TFLOP/s" in output
    assert f"with --fp8-format hybrid, {seconds / 1.3:.3g} s a step" in output


def test_any_schedules_timeline_is_drawn(capsys):
    flags = f"{TINY} --global-batch-size 8 --pipeline-model-parallel-size 2 --timeline"
    assert plan.main(f"{flags} --pipeline-schedule zero-bubble".split()) == 0
    assert "   0 FF.BWFBWFBWBW\n   1 .FBFBWFBWFBWW\n" in capsys.readouterr().out


def test_a_dry_run_that_no_gpu_holds_warns_and_exits_0():
    flags = f"{LLAMA_8B} --num-layers 300 --lr 1 --train-iters 1 --micro-batch-size 1 --dry-run"
    output = train(f"{flags} --device auto").succeeded().stdout
    assert re.search(r"needs 1\.\d TB, and no GPU holds that", output)
    assert "GPU-hours for the run" in output and "the flags are valid" in output


def test_a_model_that_fits_nowhere_is_told_what_it_needs(capsys):
    assert plan.main(f"{LLAMA_8B} --world-size 2 --gpu-memory-gb 16".split()) == 1
    assert "the leanest needs" in capsys.readouterr().err
