import json
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.messages import UserError
from megatron_lite.parallel import specs as shards
from megatron_lite.parallel.layout import Layout
from megatron_lite.planning.compute import flops_per_token
from megatron_lite.planning.traffic import traffic
from megatron_lite.tools import plan
from megatron_lite.training.settings.workload import workload_of
from tests.arguments.conftest import notices  # noqa: F401
from tests.arguments.helpers import published_scripts
from tests.model.experts.helpers import EXPERT, LATENT, SEQUENCE, SHARDS, slow
from tests.models import TINY, settings_of
from tests.planning.helpers import count_bytes
from tests.ranks import REFERENCE, train

DEEPSEEK_V3 = """--num-layers 61 --hidden-size 7168 --ffn-hidden-size 18432
    --num-attention-heads 128
    --multi-latent-attention --q-lora-rank 1536 --kv-lora-rank 512 --qk-layernorm --swiglu --bf16
    --normalization RMSNorm --norm-epsilon 1e-6 --position-embedding-type rope --disable-bias-linear
    --untie-embeddings-and-output-weights --vocab-size 129280 --num-experts 256 --moe-router-topk 8
    --moe-layer-freq [0]*3+[1]*58 --moe-ffn-hidden-size 2048 --moe-router-score-function sigmoid
    --moe-shared-expert-intermediate-size 2048 --moe-router-num-groups 8 --moe-router-group-topk 4
    --moe-router-enable-expert-bias --mtp-num-layers 1 --seq-length 4096 --micro-batch-size 1
    --global-batch-size 8192 --hidden-dropout 0 --attention-dropout 0"""


@pytest.mark.parametrize(
    ("words", "pattern"),
    [
        (["2"], [1, 0, 1, 0]),
        (["([0]*1+[1]*3)"], [0, 1, 1, 1]),
        (["2*[0,1]"], [0, 1, 0, 1]),
        (["[0,", "1,", "1,", "0]"], [0, 1, 1, 0]),  # as a shell cuts it without quotes
        (["0", "0", "1", "1"], [0, 0, 1, 1]),  # as from a list in TOML
    ],
)
def test_the_layer_pattern_is_parsed(words, pattern):
    assert layer_pattern(words, 4) == pattern


def layer_pattern(words, layers):
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "vocabulary": 9, "num_experts": 4}
    model = Architecture(num_layers=layers, moe_layer_freq=words, **sizes)
    return [int(model.has_experts(layer)) for layer in range(layers)]


@pytest.mark.parametrize(
    "text",
    ["0", "[1]*3", "[0]*4", "[2]*4", "[1]*9**99", "[1]*99999999999", "[[1]]*4", "exit()",
     "(" * 9999, "1+" * 5000 + "1", "[1]+3", "\0", "[]*99999999999999999999999"],
    ids=lambda text: repr(text[:16]),
)  # fmt: skip
def test_and_never_run(text):
    with pytest.raises(UserError, match=r"--moe-layer-freq .* (--num-layers 4|is not text)"):
        layer_pattern([text], 4)


@pytest.mark.parametrize(
    ("flags", "ranks", "words"),
    [
        ("--moe-router-topk 9", 1, "from 1 to --num-experts 8"),
        ("--moe-router-topk 1", 1, "add --moe-router-pre-softmax"),
        ("--moe-router-enable-expert-bias", 1, "needs --moe-router-score-function sigmoid"),
        ("--moe-router-num-groups 3 --moe-router-group-topk 1", 1, "not divisible"),
        ("--moe-router-num-groups 8 --moe-router-group-topk 1", 1, "topk from 1 to 1"),
        ("--moe-router-num-groups 4 --moe-router-group-topk 3", 1, "topk from 3 to 6"),
        ("--moe-aux-loss-coeff 0.1 0.2", 1, "one --moe-aux-loss-coeff for each"),
        ("--moe-router-load-balancing-type sinkhorn", 1, "sinkhorn is refused"),
        ("--moe-input-jitter-eps 0.01", 1, "--moe-input-jitter-eps 0.01 is refused"),
        ("--tensor-model-parallel-size 2", 2, "need --sequence-parallel"),
        (f"{EXPERT} 3", 3, "--num-experts 8 is not divisible"),
        (f"{EXPERT} 4 {SEQUENCE}", 4, "needs a multiple of 8 ranks"),
        (f"--num-experts 0 {EXPERT} 2", 2, "needs --num-experts"),
        ("--moe-use-upcycling", 1, "a dense model in --load"),
        ("--mtp-num-layers 1", 1, "--position-embedding-type rope"),
        ("--rope-type yarn", 1, "needs --multi-latent-attention"),
        (f"{LATENT} --group-query-attention", 1, "does not go with --group-query-attention"),
    ],
)
def test_a_mistake_is_named(flags, ranks, words):
    with pytest.raises(UserError, match=words):
        settings_of(f"--num-experts 8 {flags}", ranks)


def test_without_experts_their_flags_still_have_no_effect(notices):  # noqa: F811
    flags = f"--moe-router-topk 0 --moe-layer-freq 7 --moe-input-jitter-eps 1 {SHARDS} 8"
    assert settings_of(f"{flags} --kv-lora-rank 8").architecture == settings_of().architecture
    assert [notice.partition(": ")[2].count("--") for notice in notices] == [4, 1]


@given(*[st.integers(1, 3)] * 4, st.booleans())
def test_the_ranks_of_a_set_of_experts_hold_each_element_once(each, runs, ranks, width, gated):
    held = torch.zeros(each * runs, ranks * width * (1 + gated), 2)
    for run, rank in ((run, rank) for run in range(runs) for rank in range(ranks)):
        one = shards.split_rows([ranks * width] * (1 + gated), (2,), rank, ranks)
        for box in shards.stacked(one, each * runs, run, runs).boxes:
            held[box.index()] += 1
    assert (held == 1).all()


def test_a_stage_is_cut_a_second_time_for_the_experts():
    layout = Layout(tensor=2, data=4, pipeline=2, expert=2, expert_tensor=2)
    assert layout.groups("experts")[:3] == [(0, 1, 2, 3), (4, 5, 6, 7), (8, 9, 10, 11)]
    assert layout.groups("expert_replicas")[3:5] == [(3, 7), (8, 12)]


def test_flops_count_the_chosen_experts_alone():
    dense, sparse = (
        flops_per_token(settings_of(f"--disable-bias-linear {flags}").architecture, 16)
        for flags in (
            "--ffn-hidden-size 72",
            "--ffn-hidden-size 24 --num-experts 8 --moe-router-topk 3",
        )
    )
    assert sparse - dense == 3 * 2 * 2 * 32 * 8  # passes x layers x the router's product


@slow
@pytest.mark.parametrize("flags", [f"{EXPERT} 2", SEQUENCE, f"{SEQUENCE} {SHARDS} 1"])
def test_the_estimated_traffic_is_what_ranks_send(flags):
    flags += (
        " --num-experts 8 --hidden-size 64 --seq-length 64 --global-batch-size 16 --train-iters 2"
    )
    estimate = sum(traffic(workload_of(settings_of(flags, 2), torch.device("cpu")), 0).values())
    by_rank = train(f"{TINY} {flags}", 2, before=count_bytes).succeeded().results
    assert estimate == pytest.approx(sum(by_rank) / 2 / 2, rel=0.05)  # the load is not even


@slow
def test_deepseek_v3_is_counted_and_planned(capsys):
    assert plan.main(f"{DEEPSEEK_V3} --world-size 1024 --gpu-memory-gb 80".split()) == 0
    output = capsys.readouterr().out
    assert "671,026,404,352 parameters, 37,552,282,624 of them active" in output
    flags = re.search(r"flags of the first:\n(.*)", output)[1]
    assert EXPERT in flags
    dry_run = "--lr 1 --train-iters 1 --device auto --dry-run --world-size 1024"
    assert "671,026,404,352" in train(f"{DEEPSEEK_V3} {flags} {dry_run}").succeeded().stdout


@slow
@pytest.mark.parametrize("script", published_scripts("recent", having="--num-experts"))
def test_a_published_script_passes_a_dry_run_and_trains_when_scaled_down(script, tmp_path):
    script = json.loads(script.read_text())
    dry_run = f"{script['flags']} --dry-run --world-size {script['world_size']}"
    assert "the flags are valid" in train(dry_run, cwd=tmp_path).succeeded().stdout
    paths = {"DATA": "a_text_document", "VOCAB": "vocab.json", "MERGES": "merges.txt"}
    flags = script["flags"].replace("--load LOAD", "--load SAVE")  # one folder for both
    flags = " ".join(str(REFERENCE / paths[w]) if w in paths else w for w in flags.split())
    flags += f""" --num-layers 2 --moe-layer-freq 1 --hidden-size 64 --ffn-hidden-size 64
        --moe-ffn-hidden-size 16 --num-attention-heads 8 --seq-length 16 --micro-batch-size 1
        --global-batch-size 2 --log-interval 1 --tensor-model-parallel-size 1 {EXPERT} 2
        --pipeline-model-parallel-size 1 --exit-interval 3 --data-cache-path {tmp_path}"""
    flags += " --train-samples 1000" * ("--train-samples" in flags)
    offline = {"WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false"}
    run = train(flags, 2, cwd=tmp_path, environment=offline).succeeded()
    assert list(run.figures("load_balancing_loss")) == list(run.figures("grad norm")) == [1, 2, 3]
