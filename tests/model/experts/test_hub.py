import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron_lite.inference.cache import KeyValueCache
from megatron_lite.inference.logits import next_logits
from megatron_lite.interop.huggingface.configuration import from_config, to_config
from megatron_lite.interop.huggingface.source import HubModel
from megatron_lite.messages import UserError
from megatron_lite.model.microbatch import Microbatch
from megatron_lite.tools import convert_checkpoint
from tests.checkpoint.helpers import read, whole_tensor
from tests.interop.helpers import (
    FILES,
    LLAMA,
    SHORT_RUN,
    TOKENS,
    call,
    logit_gap,
    opened,
    their_model,
)
from tests.model.experts.helpers import EXPERT, LATENT, RUNS, SEQUENCE, slowly
from tests.models import settings_of
from tests.ranks import REFERENCE, recorded, train

SPARSE = f"{LLAMA} --num-experts 8 --moe-ffn-hidden-size 16"
DENSE_LATENT = f"""--swiglu --normalization RMSNorm --position-embedding-type rope {LATENT}
    --disable-bias-linear --qk-layernorm --norm-epsilon 1e-6"""
SIGMOID = (
    f"{DENSE_LATENT} --num-experts 8 --moe-ffn-hidden-size 16 --moe-router-score-function sigmoid"
)
DEEPSEEK = f"""{SIGMOID} --q-lora-rank 24 --moe-layer-freq [0,1] --moe-router-topk 4
    --moe-router-num-groups 4 --moe-router-group-topk 2 --moe-router-enable-expert-bias
    --moe-router-bias-update-rate 0.1 --moe-router-topk-scaling-factor 2.5 --mtp-num-layers 1
    --moe-shared-expert-intermediate-size 32 --rotary-scaling-factor 40 --mscale 0.7
    --mscale-all-dim 1.2 --yarn-original-max-position-embeddings 512 --yarn-beta-fast 8"""
QWEN2 = f"""{SPARSE} --add-qkv-bias --moe-shared-expert-intermediate-size 20
    --moe-shared-expert-gate --moe-router-pre-softmax --moe-layer-freq 2"""


@pytest.mark.parametrize(
    ("flags", "ranks", "family"),
    [
        (f"{SPARSE} {SEQUENCE} --window-size 4,0", 2, "Mixtral"),
        (QWEN2, 1, "Qwen2Moe"),
        (f"{SPARSE} --qk-layernorm --kv-channels 12 --rotary-interleaved", 1, "Qwen3Moe"),
        (DEEPSEEK, 1, "DeepseekV3"),
        slowly(f"{SIGMOID} --rotary-scaling-factor 8 {EXPERT} 2", 2, "DeepseekV3"),
        slowly(f"{DENSE_LATENT} --apply-layernorm-1p", 1, "DeepseekV3"),
    ],
    ids=["mixtral", "qwen2", "qwen3", "deepseek", "no bias or shared expert", "no experts"],
)
def test_an_export_gives_transformers_our_logits_and_comes_back(
    flags, ranks, family, tmp_path, capsys
):
    saved, out = tmp_path / "run", tmp_path / "out"
    train(f"{SHORT_RUN} {FILES} {flags} --save {saved}", ranks).succeeded()
    printed = call(convert_checkpoint, capsys, "--load", saved, "--to-hf", out)
    assert "multi-token prediction" not in printed
    has_mtp = "model.layers.2.eh_proj.weight" in load_file(out / "model.safetensors")
    assert has_mtp == ("mtp" in flags)
    theirs = their_model(out, mtp="model.layers.2.")
    assert type(theirs).__name__ == f"{family}ForCausalLM"
    gap = logit_gap(opened(load=saved).model(), theirs)
    print(f"{family}: logits differ by {gap:.1e}")
    assert gap < 1e-4
    assert logit_gap(opened(init_from_hf=str(out)).model(), theirs) < 1e-4


def test_an_import_reads_the_multi_token_prediction_that_the_run_asks_for(tmp_path):
    hub = shutil.copytree(REFERENCE / "tiny_deepseek", tmp_path / "hub")
    tensors = load_file(hub / "model.safetensors")
    # As DeepSeek-V3 stores it: one more layer, with four tensors of its own.
    for key in [key for key in tensors if key.startswith("model.layers.3.")]:
        tensors[key.replace(".3.", ".4.", 1)] = torch.randn_like(tensors[key])
    for name in ("enorm", "hnorm", "shared_head.norm"):
        tensors[f"model.layers.4.{name}.weight"] = torch.randn(32)
    tensors["model.layers.4.eh_proj.weight"] = torch.randn(32, 64)
    save_file(tensors, hub / "model.safetensors")
    flags = f"{recorded('deepseek')['flags']} --init-from-hf {hub} --lr 0 --min-lr 0 --eval-iters 0"
    run = train(f"{flags} --mtp-num-layers 2 --train-iters 1 --save {tmp_path}/run").succeeded()
    assert "start from the seed: blocks.5." in run.stdout
    places = {
        "embedding_norm": "enorm",
        "hidden_norm": "hnorm",
        "join": "eh_proj",
        "final_norm": "shared_head.norm",
        "block.attention.output": "self_attn.o_proj",
        "block.mlp.router": "mlp.gate",
    }
    saved = read(tmp_path / "run", 1)
    for ours, theirs in places.items():
        expected = tensors[f"model.layers.4.{theirs}.weight"]
        assert torch.equal(whole_tensor(saved, f"blocks.4.{ours}.weight"), expected), ours


def test_training_computes_the_yarn_that_generation_does(tmp_path):
    flags = f"{SHORT_RUN} {FILES} {DEEPSEEK} --save {tmp_path}"
    train(flags).succeeded()
    model, cache = opened(load=tmp_path).model(), KeyValueCache()
    cached = next_logits(model, TOKENS, cache)
    assert {store.shape for store in cache._buffers.values()} == {(1, 1, 1, len(TOKENS), 16 + 8)}

    ids = torch.tensor(TOKENS).unsqueeze(1)
    last = (torch.arange(len(ids)) == len(ids) - 1).float().unsqueeze(1)
    with torch.no_grad():
        loss, _ = model(Microbatch(ids, ids, ids, last))
    assert float(loss) == pytest.approx(-float(cached.log_softmax(0)[TOKENS[-1]]), abs=1e-4)


@pytest.mark.parametrize("name", RUNS)
def test_a_hub_model_comes_back_with_its_own_names_and_values(name, tmp_path, capsys):
    flags = f"--init-from-hf tiny_{name} {FILES} --data-path a_text_document --seq-length 8"
    train(
        f"{flags} --micro-batch-size 1 --train-iters 1 --lr 0 --eval-iters 0 --save {tmp_path}/run"
        " --moe-router-bias-update-rate 0"
    ).succeeded()
    call(convert_checkpoint, capsys, "--load", tmp_path / "run", "--to-hf", tmp_path / "out")
    ours, theirs = (
        load_file(f / "model.safetensors") for f in (tmp_path / "out", REFERENCE / f"tiny_{name}")
    )
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (f"{SPARSE} --moe-router-pre-softmax", "--moe-router-pre-softmax"),
        (f"{SPARSE} --moe-layer-freq 2", "--moe-layer-freq 1 0"),
        ("--num-experts 4", "--position-embedding-type"),
        (f"{SIGMOID} --norm-epsilon 1e-5", "--norm-epsilon"),
        (f"{SIGMOID} --moe-router-num-groups 4 --moe-router-group-topk 2", "by its best 2"),
        (f"{SIGMOID} --moe-layer-freq [1,0]", "--moe-layer-freq"),
        (f"{SIGMOID} --rotary-scaling-factor 4 --mscale 0.5", "--mscale"),
    ],
)
def test_what_transformers_would_compute_otherwise_is_not_exported(flags, words):
    with pytest.raises(UserError, match=words):
        to_config(settings_of(flags).architecture)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("mixtral", {"router_jitter_noise": 0.1}, "router_jitter_noise"),
        ("deepseek", {"num_experts_per_tok": 1}, "norm_topk_prob"),
        ("deepseek", {"rope_interleave": False}, "rope_interleave"),
        (
            "deepseek",
            {"rope_parameters": {"type": "yarn", "factor": 4, "attention_factor": 2}},
            "attention_factor",
        ),
    ],
)
def test_nor_imported(name, change, words):
    config = json.loads((REFERENCE / f"tiny_{name}/config.json").read_text())
    with pytest.raises(ValueError, match=words):
        from_config(config | change)


def test_a_config_that_counts_other_experts_than_the_files_hold_is_refused(tmp_path):
    folder = shutil.copytree(REFERENCE / "tiny_mixtral", tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_local_experts": 4}))
    flags = f"--init-from-hf {folder} {FILES} --mock-data --seq-length 8 --micro-batch-size 1"
    train(f"{flags} --train-iters 1 --lr 0").refused("gate.weight", "[4, 32]")


def test_flags_that_repeat_a_models_one_group_do_not_contradict_it(tmp_path):
    config = json.loads((REFERENCE / "tiny_deepseek/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"n_group": 1, "topk_group": 1}))
    given = {"moe_router_num_groups": 1, "moe_router_group_topk": 1, "vocab_file": "given"}
    assert HubModel.open(str(tmp_path)).join(given)["num_experts"] == 16
    with pytest.raises(UserError, match="contradicts"):
        HubModel.open(str(tmp_path)).join(given | {"moe_router_num_groups": 4})


def test_a_deepseek_with_only_dense_layers_needs_no_routing():
    unset = dict.fromkeys(["n_group", "topk_group", "routed_scaling_factor"])
    _, architecture = from_config({"model_type": "deepseek_v3", "num_hidden_layers": 2} | unset)
    assert architecture.multi_latent_attention and not architecture.num_experts
