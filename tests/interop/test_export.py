import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.checkpoint.find import open_checkpoint
from megatron_lite.interop.huggingface import export
from megatron_lite.interop.huggingface.configuration import to_config
from megatron_lite.messages import UserError
from megatron_lite.tools import convert_checkpoint
from tests.checkpoint.helpers import contents, whole_tensor
from tests.interop.helpers import (
    FILES,
    LLAMA,
    SHORT_RUN,
    call,
    logit_gap,
    opened,
    refusal,
    their_model,
    transformers,
)
from tests.ranks import train

FOUR_RANKS = "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --sequence-parallel"
STORED_OTHERWISE = "--rotary-interleaved --apply-layernorm-1p"
MODELS = {
    "llama": (
        f"{LLAMA} {FOUR_RANKS} --use-rope-scaling --untie-embeddings-and-output-weights",
        4,
        "LlamaForCausalLM",
    ),
    "gpt without biases": (
        "--disable-bias-linear --tensor-model-parallel-size 2 --use-distributed-optimizer",
        4,
        "GPT2LMHeadModel",
    ),
    "untied gpt": (
        "--apply-layernorm-1p --untie-embeddings-and-output-weights --eod-mask-loss "
        "--reset-attention-mask --reset-position-ids",
        1,
        "GPT2LMHeadModel",
    ),
    "llama with biases": (LLAMA.replace("--disable-bias-linear", ""), 1, "LlamaForCausalLM"),
    "qwen2": (
        f"{LLAMA} {STORED_OTHERWISE} --add-qkv-bias --rotary-base 500",
        1,
        "Qwen2ForCausalLM",
    ),
    "qwen3": (f"{LLAMA} {STORED_OTHERWISE} --qk-layernorm --kv-channels 12", 1, "Qwen3ForCausalLM"),
    "mistral": (
        f"{LLAMA} --window-size 2,0 --rope-type yarn --rotary-scaling-factor 4",
        1,
        "MistralForCausalLM",
    ),
    "olmo2": (
        f"{LLAMA} {STORED_OTHERWISE} --norm-placement after --qk-norm-across-heads "
        "--tensor-model-parallel-size 2",
        2,
        "Olmo2ForCausalLM",
    ),
    "gemma3": (
        f"{LLAMA.replace('swiglu', 'geglu')} --norm-placement both --qk-layernorm "
        "--scale-embeddings --window-size 2,0 --window-attn-skip-freq 2 --window-rotary-base 50 "
        "--rotary-seq-len-interpolation-factor 8 --softmax-scale 0.1889822 "
        "--final-logit-softcapping 4",
        1,
        "Gemma3ForCausalLM",
    ),
    # No layer reads the global base or its scaling, so the checkpoint has neither.
    "gemma3 whose layers all slide": (
        f"{LLAMA.replace('swiglu', 'geglu')} --norm-placement both --qk-layernorm "
        "--scale-embeddings --window-size 2,0 --window-attn-skip-freq 6 --window-rotary-base 50 "
        "--rotary-base 1000000 --rotary-seq-len-interpolation-factor 8",
        1,
        "Gemma3ForCausalLM",
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_an_export_loads_in_transformers_and_gives_our_logits(name, tmp_path, capsys):
    flags, ranks, class_name = MODELS[name]
    saved, out = tmp_path / "run", tmp_path / "out"
    training = train(f"{SHORT_RUN} {FILES} {flags} --save {saved}", ranks).succeeded()
    assert f"exports to {class_name}" in training.stdout
    words = ["--load", saved, "--to-hf", out]
    if name == "qwen2":
        assert "would give other ids" in refusal(convert_checkpoint, capsys, *words)
        assert not out.exists()
        words.append("--allow-tokenizer-mismatch")
    call(convert_checkpoint, capsys, *words)
    ours, theirs = opened(load=saved), their_model(out)
    assert type(theirs).__name__ == class_name
    gap = logit_gap(ours.model(), theirs)
    print(f"{name}: logits differ by {gap:.1e}")
    assert gap < 1e-4
    assert logit_gap(opened(init_from_hf=str(out)).model(), theirs) < 1e-4

    assert transformers.pipeline("text-generation", str(out))("the")[0]["generated_text"]
    loader = transformers.PreTrainedTokenizerFast if name == "qwen2" else transformers.AutoTokenizer
    tokenizer, text = loader.from_pretrained(out), "It's the king,\n\n  and 123 café"
    assert tokenizer(text).input_ids == ours.tokenizer.encode(text)
    assert tokenizer.eos_token_id == theirs.config.eos_token_id == ours.tokenizer.eod


def test_a_qwen2_with_qwens_rules_is_exported_and_gives_the_same_ids(reference, tmp_path, capsys):
    vocab = json.loads((reference / "vocab.json").read_text())
    merges = [tuple(line.split()) for line in (reference / "merges.txt").read_text().splitlines()]
    transformers.Qwen2Tokenizer(vocab, merges[1:]).save_pretrained(tmp_path / "qwen")
    flags = f"--tokenizer-type HuggingFaceTokenizer --tokenizer-model {tmp_path}/qwen"
    train(f"{SHORT_RUN} {LLAMA} --add-qkv-bias {flags} --save {tmp_path}/run").succeeded()
    call(convert_checkpoint, capsys, "--load", tmp_path / "run", "--to-hf", tmp_path / "out")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    text = "It's the king,\n\n  and 123 cafe\u0301"
    assert theirs(text).input_ids == opened(load=tmp_path / "run").tokenizer.encode(text)


def test_another_runs_export_is_replaced_only_when_asked(run, tmp_path, capsys):
    other, out = tmp_path / "other", tmp_path / "out"
    ids = "--tokenizer-type NullTokenizer --vocab-size 400"
    train(f"{SHORT_RUN} {ids} --save {other}").succeeded()
    call(convert_checkpoint, capsys, "--load", run, "--to-hf", out)
    before = contents(out)
    words = "--load", other, "--to-hf", out
    assert "written from other input" in refusal(convert_checkpoint, capsys, *words)
    assert contents(out) == before
    (out / "notes.txt").write_text("mine")
    call(convert_checkpoint, capsys, *words, "--overwrite")
    assert (out / "notes.txt").read_text() == "mine"
    assert their_model(out).config.vocab_size == 401
    assert not list(out.glob("tokenizer*"))  # which was the first run's

    own = run / "iter_0000004"
    before = contents(own)
    words = "--load", run, "--to-hf", own, "--overwrite"
    assert "would overwrite the input" in refusal(convert_checkpoint, capsys, *words)
    assert contents(own) == before


def test_the_step_and_type_are_chosen_and_fp32_stays_exact(run, tmp_path, capsys):
    for words, step, dtype in [
        ([], 4, torch.float32),
        (["--ckpt-step", 2, "--dtype", "bf16"], 2, torch.bfloat16),
        (["--dtype", "fp16"], 4, torch.float16),
    ]:
        call(convert_checkpoint, capsys, "--load", run, "--to-hf", tmp_path, *words)
        stored = load_file(tmp_path / "model.safetensors")["transformer.h.3.mlp.c_fc.weight"]
        master = whole_tensor(open_checkpoint(run, step), "blocks.3.mlp.up.weight")
        assert stored.dtype == transformers.AutoConfig.from_pretrained(tmp_path).dtype == dtype
        assert torch.equal(stored, master.T.to(dtype))


def test_a_bf16_run_on_bare_ids_exports_as_bf16_with_no_tokenizer(tmp_path, capsys):
    ids = "--tokenizer-type NullTokenizer --vocab-size 400"
    train(f"{SHORT_RUN} {ids} --bf16 --save {tmp_path}/run").succeeded()
    out = tmp_path / "out"
    printed = call(convert_checkpoint, capsys, "--load", tmp_path / "run", "--to-hf", out)
    config = json.loads((out / "config.json").read_text())
    assert (config["torch_dtype"], config["eos_token_id"]) == ("bfloat16", 400)
    assert "add your tokenizer" in printed and not list(out.glob("tokenizer*"))


@pytest.mark.parametrize("name", ["notes.txt", "config.json", export.RECORD])
def test_a_folder_that_was_changed_after_its_export_is_left_alone(name, run, tmp_path, capsys):
    call(convert_checkpoint, capsys, "--load", run, "--to-hf", tmp_path)
    (tmp_path / name).write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    message = refusal(convert_checkpoint, capsys, "--load", run, "--to-hf", tmp_path)
    assert "never overwritten" in message
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_other_folders_and_files_are_never_overwritten(run, reference, tmp_path, capsys):
    model = shutil.copytree(reference / "tiny_llama", tmp_path / "model")
    for target in (model, run, model / "config.json"):
        assert str(target) in refusal(convert_checkpoint, capsys, "--load", run, "--to-hf", target)
    for path in model.iterdir():
        assert path.read_bytes() == (reference / "tiny_llama" / path.name).read_bytes()


def test_an_export_that_fails_leaves_the_earlier_one(run, tmp_path, capsys, monkeypatch):
    call(convert_checkpoint, capsys, "--load", run, "--to-hf", tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(export.SavedState, "fill", lambda _, piece: piece.tensor.fill_(1e9))
    words = "--load", run, "--to-hf", tmp_path, "--dtype", "fp16"
    assert "not finite in torch.float16" in refusal(convert_checkpoint, capsys, *words)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


ROTARY = {
    "position_embedding_type": "rope",
    "normalization": "RMSNorm",
    "swiglu": True,
    "add_bias_linear": False,
}


@pytest.mark.parametrize(
    "values, flag",
    [
        ({"swiglu": True}, "--swiglu"),
        ({"normalization": "RMSNorm"}, "--normalization RMSNorm"),
        ({"position_embedding_type": "none"}, "--position-embedding-type none"),
        ({"kv_channels": 8}, "--kv-channels 8"),
        ({"group_query_attention": True}, "--group-query-attention"),
        ({"qk_layernorm": True}, "--qk-layernorm"),
        (ROTARY | {"rotary_percent": 0.5}, "--rotary-percent 0.5"),
        (ROTARY | {"normalization": "LayerNorm"}, "--normalization LayerNorm"),
        (ROTARY | {"swiglu": False}, "no --swiglu"),
        (ROTARY | {"swiglu": False, "squared_relu": True}, "--squared-relu"),
        (ROTARY | {"qk_layernorm": True, "window_size": ("3",)}, "--window-size 3 0"),
        (ROTARY | {"final_logit_softcapping": 5.0}, "--final-logit-softcapping 5.0"),
        ({"embedding_norm": True}, "--embedding-norm"),
        (ROTARY | {"qk_layernorm": True, "add_qkv_bias": True}, "--add-qkv-bias"),
    ],
)
def test_a_model_with_no_counterpart_is_refused_by_its_flag(values, flag):
    sizes = {"num_layers": 1, "hidden_size": 64, "num_attention_heads": 4, "vocabulary": 9}
    with pytest.raises(UserError, match=f"with {flag}$"):
        to_config(Architecture(**sizes, max_position_embeddings=8, **values))
