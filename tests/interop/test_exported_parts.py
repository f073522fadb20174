"""A model that is trained from Megatron's flags exports to its family, with all that it learnt."""

import json

import pytest
import torch
from safetensors.torch import load_file

from megatron_lite.interop.huggingface.configuration import to_config
from megatron_lite.messages import UserError
from megatron_lite.tools import convert_checkpoint
from tests.checkpoint.helpers import read, whole_tensor
from tests.interop.helpers import (
    DATA,
    FILES,
    LLAMA,
    SHORT_RUN,
    call,
    logit_gap,
    opened,
    their_model,
)
from tests.models import settings_of
from tests.ranks import train

pytestmark = pytest.mark.filterwarnings("ignore:Initializing zero-element")

EXPERTS = "--num-experts 4 --moe-ffn-hidden-size 16"
SHARED = "--moe-shared-expert-intermediate-size 16"
SIGMOID = f"{EXPERTS} --moe-router-score-function sigmoid"
DELTA_NET = """--experimental-attention-variant gdn --linear-attention-freq 2
    --linear-key-head-dim 8 --linear-value-head-dim 4 --linear-num-key-heads 2
    --linear-num-value-heads 4"""
GATED = f"{LLAMA} --qk-layernorm --attention-output-gate --rotary-percent 0.5"
QWEN3_5 = f"{GATED} {DELTA_NET}"
QWEN3_NEXT = f"{QWEN3_5} --apply-layernorm-1p {EXPERTS} {SHARED} --moe-shared-expert-gate"
OLMO = f"{LLAMA} --norm-placement after --qk-norm-across-heads"
OLMO_HYBRID = f"{OLMO} {DELTA_NET} --linear-norm-placement before"
GPT_OSS = f"""{LLAMA.replace("swiglu", "quick-geglu")} {EXPERTS} --glu-linear-offset 1
    --activation-func-clamp-value 1 --softmax-type learnable --window-size 3,0
    --window-attn-skip-freq 2"""
GLM = f"{LLAMA} {SIGMOID} --rotary-percent 0.5 --add-qkv-bias --moe-layer-freq [0,1]"
NEMOTRON = f"""--normalization RMSNorm --position-embedding-type none --disable-bias-linear
    --squared-relu --mamba-num-groups 2 --mamba-head-dim 8 --mamba-state-dim 4 {SIGMOID}
    --moe-latent-size 8 --hybrid-layer-pattern"""
MUP = "--use-mup --mup-base-hidden-size 8 --mup-embedding-mult 3 --mup-base-head-dim 3"
CONVERTED = "--rotary-interleaved --softmax-scale 0.6"


def exported(flags, folder, capsys, *words):
    """Train, and export to `folder`/out. Returns what the export printed."""
    train(f"{flags} --save {folder}/run").succeeded()
    return call(
        convert_checkpoint, capsys, "--load", folder / "run", "--to-hf", folder / "out", *words
    )


def from_seed(flags):
    return f"{SHORT_RUN} {FILES} {flags}"


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        (f"{QWEN3_5} {CONVERTED}", "Qwen3_5"),
        (f"{GPT_OSS} {MUP} --rotary-interleaved", "GptOss"),
        (f"{NEMOTRON} ME*- --apply-layernorm-1p --softmax-scale 0.6", "NemotronH"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (f"{GATED} {MUP} {EXPERTS}", "Qwen3Next"),
                (f"{GLM} {MUP} --rotary-interleaved --mtp-num-layers 1", "Glm4Moe"),
                (f"{OLMO_HYBRID} {CONVERTED} --apply-layernorm-1p", "OlmoHybrid"),
                (f"{OLMO_HYBRID} --position-embedding-type none", "OlmoHybrid"),
                (f"{OLMO} --window-size 3,0 --window-attn-skip-freq 2 {MUP}", "Olmo3"),
                (f"{LLAMA} --no-rope-freq 2 {MUP} --rotary-interleaved", "SmolLM3"),
                (f"{LLAMA} --position-embedding-type none", "SmolLM3"),
                (f"{GPT_OSS} --add-qkv-bias --enable-gpt-oss", "GptOss"),
                (f"{NEMOTRON} *E*- {MUP}", "NemotronH"),
            ]
        ),
    ],
    ids=lambda value: "" if " " in value else value,
)
def test_transformers_gives_our_logits(flags, name, tmp_path, capsys):
    exported(from_seed(flags), tmp_path, capsys)
    theirs = their_model(tmp_path / "out", mtp="model.layers.2.")
    assert type(theirs).__name__ == f"{name}ForCausalLM"
    assert logit_gap(opened(load=tmp_path / "run").model(), theirs) < 1e-4


@pytest.mark.parametrize(
    ("flags", "depths", "key", "places"),
    [
        (
            f"{QWEN3_NEXT} --mtp-num-layers 1",
            1,
            "num_nextn_predict_layers",
            {
                "2.embedding_norm": "mtp.pre_fc_norm_embedding",
                "2.hidden_norm": "mtp.pre_fc_norm_hidden",
                "2.join": "mtp.fc",
                "2.final_norm": "mtp.norm",
                "2.block.attention.output": "mtp.layers.0.self_attn.o_proj",
            },
        ),
        (
            f"{NEMOTRON} ME*-/*E/*E {SHARED} --moe-router-enable-expert-bias "
            "--untie-embeddings-and-output-weights",
            2,
            "num_nextn_predict_layers",
            {
                "4.embedding_norm": "mtp.layers.0.enorm",
                "4.hidden_norm": "mtp.layers.0.hnorm",
                "6.join": "mtp.layers.2.eh_proj",
                "5.final_norm": "mtp.layers.1.final_layernorm",
                "7.block.mlp.latent_down": "mtp.layers.3.mixer.fc1_latent_proj",
            },
        ),
        pytest.param(
            f"{QWEN3_5} --apply-layernorm-1p --mtp-num-layers 1",
            1,
            "mtp_num_hidden_layers",
            {"2.join": "mtp.fc", "2.block.mlp.down": "mtp.layers.0.mlp.down_proj"},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            f"{GLM} --moe-router-enable-expert-bias --mtp-num-layers 2",
            2,
            "num_nextn_predict_layers",
            {"2.join": "model.layers.2.eh_proj", "3.final_norm": "model.layers.3.shared_head.norm"},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["qwen3_next", "nemotron_h", "qwen3_5", "glm4_moe"],
)
def test_multi_token_prediction_travels_both_ways(flags, depths, key, places, tmp_path, capsys):
    assert "left out" not in exported(from_seed(flags), tmp_path, capsys)
    assert json.loads((tmp_path / "out/config.json").read_text())[key] == depths
    written = load_file(tmp_path / "out/model.safetensors")
    saved = read(tmp_path / "run", 2)
    for ours, theirs in places.items():
        assert torch.equal(
            whole_tensor(saved, f"blocks.{ours}.weight"), written[f"{theirs}.weight"]
        )
    theirs = their_model(tmp_path / "out", mtp=("mtp.", "model.layers.2.", "model.layers.3."))
    assert logit_gap(opened(load=tmp_path / "run").model(), theirs) < 1e-4

    unchanged = f"{DATA} --train-iters 1 --lr 0 --eval-iters 0 --moe-router-bias-update-rate 0"
    again = tmp_path / "again"
    exported(f"--init-from-hf {tmp_path}/out {unchanged} --mtp-num-layers {depths}", again, capsys)
    rewritten = load_file(again / "out/model.safetensors")
    assert rewritten.keys() == written.keys()
    assert all(torch.equal(rewritten[name], written[name]) for name in written)


def test_depths_that_a_family_has_no_names_for_are_left_out_with_a_notice(tmp_path, capsys):
    printed = exported(from_seed(f"{QWEN3_5} --mtp-num-layers 2"), tmp_path, capsys)
    assert "multi-token prediction from depth 2 on" in printed
    assert json.loads((tmp_path / "out/config.json").read_text())["mtp_num_hidden_layers"] == 1


def test_the_decays_parameters_lose_no_digits_in_bf16(tmp_path, capsys):
    exported(from_seed(f"{NEMOTRON} ME*-"), tmp_path, capsys, "--dtype", "bf16")
    written = load_file(tmp_path / "out/model.safetensors")
    assert written["backbone.layers.0.mixer.conv1d.weight"].dtype == torch.bfloat16
    flags = f"--init-from-hf {tmp_path}/out {DATA} --bf16 --train-iters 1 --lr 0 --eval-iters 0"
    train(f"{flags} --save {tmp_path}/again").succeeded()
    for name in ("decay.A_log", "decay.dt_bias", "D"):
        trained = whole_tensor(read(tmp_path / "run", 2), f"blocks.0.attention.{name}")
        assert not torch.equal(trained.bfloat16().float(), trained)
        assert torch.equal(written[f"backbone.layers.0.mixer.{name.split('.')[-1]}"], trained)
        assert torch.equal(
            whole_tensor(read(tmp_path / "again", 1), f"blocks.0.attention.{name}"), trained
        )


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (f"{QWEN3_5} --linear-allow-neg-eigval", "Qwen3_5.*--linear-allow-neg-eigval"),
        (f"{QWEN3_5} {EXPERTS} {SHARED}", "Qwen3Next.*--moe-shared-expert-gate"),
        (f"{OLMO} {DELTA_NET}", "OlmoHybrid.*--linear-norm-placement"),
        (f"{GPT_OSS} --glu-linear-offset 2", "GptOss.*--glu-linear-offset 2"),
        (GPT_OSS.replace("--activation-func-clamp-value 1", ""), "GptOss.*--activation-func-clamp"),
        (f"{NEMOTRON} ME*G", "NemotronH.*'G'"),
        (f"{NEMOTRON} ME*- --position-embedding-type rope", "NemotronH.*--position-embedding-type"),
    ],
    ids=range(7),
)
def test_what_the_family_lacks_is_named(flags, words):
    with pytest.raises(UserError, match=words):
        to_config(settings_of(flags).architecture)
