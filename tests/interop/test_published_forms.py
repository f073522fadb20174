"""Weights as their makers publish them: in FP8 or MXFP4, or beside an image encoder."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron_lite.interop.huggingface.stored_values import find_values
from megatron_lite.interop.huggingface.weight_files import map_tensors
from megatron_lite.tools import convert_checkpoint, generate
from tests.interop.helpers import (
    DATA,
    add_tokenizer,
    call,
    change_config,
    copy_model,
    logit_gap,
    opened,
    refusal,
    their_model,
    transformers,
)
from tests.interop.random_models import SETTINGS, SIZES, saved_model
from tests.ranks import train

UNCHANGED = f"{DATA} --train-iters 1 --lr 0 --eval-iters 0 --moe-router-bias-update-rate 0"


def random_fp8(*shape):
    return (torch.randn(shape) * 50).to(torch.float8_e4m3fn)


def their_widened(values, scales):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    return Fp8Dequantize(None)._dequantize_one(values, scales, torch.float32)


def found(tensors, path, config):
    save_file(tensors, path / "w.safetensors")
    return find_values("w", map_tensors(path / "w.safetensors"), config)


def assert_exports_as(source, widened, tmp_path, capsys, ranks=1, layout=""):
    flags = f"--init-from-hf {source} {UNCHANGED} {layout} --save {tmp_path}/run"
    train(flags, ranks).succeeded()
    call(convert_checkpoint, capsys, "--load", tmp_path / "run", "--to-hf", tmp_path / "out")
    written = load_file(tmp_path / "out/model.safetensors")
    assert written.keys() == widened.keys()
    assert all(torch.equal(written[key], widened[key]) for key in widened)
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())


@pytest.mark.parametrize("ending", ["_scale_inv", "_scale"])
@pytest.mark.parametrize("grid", [(), (1,), (12,), (12, 1), (3, 2), (12, 4)])
def test_fp8_with_a_scale_for_the_tensor_each_row_or_each_block(grid, ending, tmp_path):
    values = random_fp8(12, 16)
    scales = torch.rand(grid)
    expected = their_widened(values, scales.reshape([*grid, 1, 1][:2]))
    assert torch.equal(
        found({"w": values, f"w{ending}": scales}, tmp_path, {}).read(None), expected
    )


@pytest.mark.parametrize("rows", [192, 576])
def test_fp8_whose_last_blocks_are_cut_short(rows, tmp_path):
    """DeepSeek-V3 has 576 rows in blocks of 128."""
    grid = (math.ceil(rows / 128), 2)
    whole = random_fp8(128 * grid[0], 256)
    scales = torch.rand(grid)
    tensors = {"w": whole[:rows, :200].contiguous(), "w_scale_inv": scales}
    config = {"quantization_config": {"weight_block_size": [128, 128]}}
    expected = their_widened(whole, scales)[:rows, :200]
    assert torch.equal(found(tensors, tmp_path, config).read(None), expected)


def test_stacked_experts_in_fp8_with_powers_of_two_as_scales(tmp_path):
    values = random_fp8(3, 8, 8)
    scales = torch.randint(120, 130, (3, 2, 4), dtype=torch.uint8)
    widened = found({"w": values, "w_scale_inv": scales}, tmp_path, {})
    assert torch.equal(widened.read(2), their_widened(values, scales)[2])


def in_fp8(folder):
    """Put a folder's projections into FP8 by blocks, and return what transformers makes of them."""
    stored = load_file(folder / "model.safetensors")
    widened = dict(stored)
    for key, weight in widened.items():
        if "_proj" in key:
            scales = torch.rand(weight.shape[0] // 16, weight.shape[1] // 16) * 1e-3
            stored[key] = random_fp8(*weight.shape)
            stored[f"{key}_scale_inv"] = scales
            widened[key] = their_widened(stored[key], scales)
    save_file(stored, folder / "model.safetensors")
    quantisation = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    change_config(folder, quantization_config=quantisation)
    return widened


def test_a_model_in_fp8_is_widened_on_two_ranks(tmp_path, capsys):
    saved_model("qwen3_next", tmp_path / "model")
    widened = in_fp8(tmp_path / "model")
    assert_exports_as(
        tmp_path / "model",
        widened,
        tmp_path,
        capsys,
        2,
        "--tensor-model-parallel-size 2 --sequence-parallel",
    )


@pytest.mark.parametrize("scales", [None, torch.ones(5, 7)], ids=["absent", "unfit"])
def test_fp8_without_its_scales_is_refused(scales, tmp_path, capsys):
    saved_model("llama", tmp_path)
    in_fp8(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    stored["model.layers.1.mlp.up_proj.weight_scale_inv"] = scales
    save_file(
        {key: x for key, x in stored.items() if x is not None}, tmp_path / "model.safetensors"
    )
    message = refusal(generate, capsys, "--init-from-hf", tmp_path)
    assert "layers.1.mlp.up_proj.weight is F8_E4M3" in message


def test_gpt_oss_in_mxfp4_is_widened(tmp_path, capsys):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    folder = tmp_path / "model"
    saved_model("gpt_oss", folder)
    stored = load_file(folder / "model.safetensors")
    widened = dict(stored)
    for key in [key for key in stored if key.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(key).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(118, 124, blocks.shape[:-1], dtype=torch.uint8)
        stored |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        widened[key] = convert_moe_packed_tensors(blocks, scales).float()
    save_file(stored, folder / "model.safetensors")
    change_config(folder, quantization_config={"quant_method": "mxfp4"})
    assert_exports_as(folder, widened, tmp_path, capsys)


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("wrapper", ["qwen3_5", "qwen3_5_moe"])
def test_the_text_model_is_read_out_of_a_vision_language_model(wrapper, is_tied, tmp_path, capsys):
    text = SIZES | SETTINGS[f"{wrapper}_text"] | {"tie_word_embeddings": is_tied}
    vision = {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "out_hidden_size": 64,
    }
    config = transformers.AutoConfig.for_model(
        wrapper, text_config=text, vision_config=vision, tie_word_embeddings=is_tied
    )
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    add_tokenizer(tmp_path)
    assert "model.language_model.norm.weight" in load_file(tmp_path / "model.safetensors")

    ours = opened(init_from_hf=str(tmp_path)).model()
    assert "only the text model" in capsys.readouterr().out
    assert ours.spec.tied_embeddings == is_tied
    assert logit_gap(ours, their_model(tmp_path)) < 1e-4


@pytest.mark.parametrize(
    ("key", "value"), [("is_causal", False), ("per_layer_config", {"1": {"sliding_window": 4}})]
)
def test_a_key_that_changes_a_model_of_any_family_is_refused(key, value, tmp_path, capsys):
    folder = copy_model("tiny_llama", tmp_path)
    change_config(folder, **{key: value})
    assert f"its {key} is" in refusal(generate, capsys, "--init-from-hf", folder)


def test_fp8_that_was_cast_without_its_scales_is_refused(tmp_path, capsys):
    folder = copy_model("tiny_llama", tmp_path)
    stored = load_file(folder / "model.safetensors")
    stored["model.layers.1.mlp.up_proj.weight_scale_inv"] = torch.full((1, 1), 0.01)
    save_file(stored, folder / "model.safetensors")
    assert "beside scales for FP8" in refusal(generate, capsys, "--init-from-hf", folder)
