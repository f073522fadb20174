"""Import takes each form in which transformers takes weights, and says why it takes no other."""

import json
import pickle
import re
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from megatron_lite.interop.huggingface.configuration import from_config
from megatron_lite.interop.huggingface.weight_files import map_tensors
from megatron_lite.messages import UserError
from megatron_lite.tools import generate
from tests.interop.helpers import change_config, copy_model, logit_gap, opened, refusal, their_model
from tests.ranks import REFERENCE

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 100\n"


@pytest.fixture
def llama(tmp_path):
    return copy_model("tiny_llama", tmp_path)


def taken_weights(folder):
    """A folder's tensors, whose file is deleted."""
    weights = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return weights


def assert_logits_of(name, folder):
    ours = opened(init_from_hf=str(folder)).model()
    assert logit_gap(ours, their_model(REFERENCE / name)) < 1e-4
    return ours


@pytest.mark.parametrize("name", ["tiny_mixtral", "tiny_qwen3_moe", "tiny_deepseek"])
@pytest.mark.parametrize("prefix", ["model.", ""])
def test_experts_that_are_fused_into_two_tensors_a_layer(name, prefix, tmp_path):
    folder = copy_model(name, tmp_path)
    state = their_model(REFERENCE / name).state_dict()
    assert state["model.layers.3.mlp.experts.gate_up_proj"].dim() == 3
    renamed = {re.sub(r"^model\.", prefix, key): x for key, x in state.items()}
    save_file(renamed, folder / "model.safetensors")
    assert_logits_of(name, folder)


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("name", ["tiny_gpt2", "tiny_mixtral"])
def test_a_state_dict_of_torch_save(name, is_zip, tmp_path):
    folder = copy_model(name, tmp_path)
    taken_weights(folder)
    theirs = their_model(REFERENCE / name)
    state = theirs.state_dict(keep_vars=True) | {"mask": torch.ones(3, dtype=torch.bool)}
    torch.save(state, folder / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    ours = assert_logits_of(name, folder)
    assert ours.spec.tied_embeddings == theirs.config.tie_word_embeddings


def test_pickled_shards_of_views_with_a_head_that_the_config_calls_tied(llama):
    weights = taken_weights(llama)
    views = {}
    for name, x in weights.items():
        views[name] = torch.cat([x, x]).t().contiguous().t()[len(x) :]
    weight_map = {name: f"pytorch_model-{len(name) % 2}.bin" for name in views}
    for file in set(weight_map.values()):
        torch.save({name: x for name, x in views.items() if weight_map[name] == file}, llama / file)
    (llama / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    change_config(llama, tie_word_embeddings=True)
    assert not assert_logits_of("tiny_llama", llama).spec.tied_embeddings


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_cut_pickle_is_refused_wherever_it_is_cut(is_zip, tmp_path):
    path = tmp_path / "pytorch_model.bin"
    state = {"a": torch.ones(5, 3).bfloat16(), "b": torch.ones(7)}
    torch.save(state, path, _use_new_zipfile_serialization=is_zip)
    whole = path.read_bytes()
    assert {key: x.dtype for key, x in map_tensors(path).items()} == {"a": "BF16", "b": "F32"}

    @given(st.integers(0, len(whole) - 1))
    def refused(length):
        path.write_bytes(whole[:length])
        with pytest.raises(UserError, match=r"pytorch_model\.bin is not a whole"):
            map_tensors(path)

    refused()


def test_other_names_of_an_activation():
    config = json.loads((REFERENCE / "tiny_llama/config.json").read_text())
    assert from_config(config | {"hidden_act": "swish"}) == from_config(config)


def quantised(weights, **parts):
    """The weights with each projection's matrix replaced by these tensors."""
    kept = {name: x for name, x in weights.items() if "_proj" not in name}
    for name in weights.keys() - kept.keys():
        for part, dtype in parts.items():
            kept[name.replace("weight", part)] = torch.zeros(4, 4).to(dtype)
    return kept


@pytest.mark.parametrize("is_stated", [True, False])
@pytest.mark.parametrize(
    ("method", "guess", "parts"),
    [
        ("awq", "AWQ", {"qweight": torch.int32, "scales": torch.half}),
        ("gptq", "GPTQ", {"qweight": torch.int32, "g_idx": torch.int32}),
        ("bitsandbytes", "bitsandbytes", {"weight": torch.uint8, "weight.absmax": torch.float}),
        ("compressed-tensors", "compressed-tensors", {"weight_packed": torch.int32}),
        ("mlx", "scaled", {"weight": torch.int32, "scales": torch.half}),
    ],
)
def test_quantised_weights_are_named(method, guess, parts, is_stated, llama, capsys):
    save_file(quantised(taken_weights(llama), **parts), llama / "model.safetensors")
    if is_stated:
        change_config(llama, quantization_config={"quant_method": method})
    message = refusal(generate, capsys, "--init-from-hf", llama)
    assert f"is quantised ({method if is_stated else guess}" in message


@pytest.mark.parametrize("base", ["q_proj.base_layer.", "q_proj."])
def test_an_adapter_that_is_not_merged_is_named(base, llama, capsys):
    weights = {name.replace("q_proj.", base): x for name, x in taken_weights(llama).items()}
    weights["model.layers.0.self_attn.q_proj.lora_A.default.weight"] = torch.ones(2, 32)
    save_file(weights, llama / "model.safetensors")
    assert "LoRA adapter that is not merged" in refusal(generate, capsys, "--init-from-hf", llama)


def test_a_model_that_was_saved_without_its_output_layer_is_named(llama, capsys):
    weights = taken_weights(llama)
    del weights["lm_head.weight"]
    save_file(weights, llama / "model.safetensors")
    change_config(llama, architectures=["LlamaForSequenceClassification"])
    assert "ForSequenceClassification" in refusal(generate, capsys, "--init-from-hf", llama)


ONE_SHARD = json.dumps({"weight_map": {"a": "model-00002-of-00002.safetensors"}})


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"model.safetensors": LFS_POINTER}, "model.safetensors is a Git LFS pointer"),
        ({"pytorch_model.bin": LFS_POINTER}, "pytorch_model.bin is a Git LFS pointer"),
        ({"model.safetensors.index.json": LFS_POINTER}, "index.json is a Git LFS pointer"),
        ({"config.json": LFS_POINTER}, "is a Git LFS pointer"),
        ({"config.json": "[]"}, "no JSON object"),
        ({"model.safetensors": ""}, "not a whole safetensors file"),
        ({"model.safetensors.index.json": ONE_SHARD}, "lacks the shard model-00002-of-00002"),
        ({"model-00001-of-00002.safetensors": ""}, "no model.safetensors.index.json"),
        ({"model.fp16.safetensors": ""}, "if model.fp16.safetensors is the model"),
        ({"adapter_model.safetensors": ""}, "only a LoRA"),
        ({"adapter_config.json": "{}", "config.json": None}, "only a LoRA"),
        ({"model-Q4_K_M.gguf": ""}, "GGUF"),
        ({"model-Q4_K_M.gguf": "", "config.json": None}, "GGUF"),
        ({"consolidated.00.pth": "", "config.json": None}, "Meta's or Mistral's own format"),
        ({"checkpoint-500/config.json": "{}", "config.json": None}, "checkpoint-500"),
        ({"tf_model.h5": ""}, "TensorFlow"),
        ({}, "neither model.safetensors nor pytorch_model.bin"),
    ],
)
def test_what_stands_in_place_of_a_model_is_named(files, cause, llama, capsys):
    taken_weights(llama)
    for name, content in files.items():
        if content is None:
            (llama / name).unlink()
        else:
            (llama / name).parent.mkdir(exist_ok=True)
            (llama / name).write_text(content)
    assert cause in refusal(generate, capsys, "--init-from-hf", llama)


def test_a_gguf_file_is_named(tmp_path, capsys):
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    assert "llama.cpp" in refusal(generate, capsys, "--init-from-hf", tmp_path / "model.gguf")


class Copies:
    """An object that copies a file when it is unpickled."""

    def __init__(self, target):
        self.target = target

    def __reduce__(self):
        return shutil.copy, (__file__, str(self.target))


def test_the_code_in_a_pickle_is_never_run(llama, tmp_path, capsys):
    code = Copies(tmp_path / "ran")
    torch.save(taken_weights(llama) | {"extra": code}, llama / "pytorch_model.bin")
    assert_logits_of("tiny_llama", llama)
    (llama / "pytorch_model.bin").write_bytes(pickle.dumps(code))
    assert "not a whole state dict" in refusal(generate, capsys, "--init-from-hf", llama)
    assert not code.target.exists()
