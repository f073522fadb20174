"""Adapters on linear layers, by way of the LoRA example: training, use and export."""

import os

import pytest
import torch

import pretrain_gpt
from megatron_lite import api
from megatron_lite.inference.batching import can_cache, state_layout
from megatron_lite.tools import convert_checkpoint, generate
from tests.checkpoint.helpers import read, whole_tensor
from tests.conversations import dataset_of, made_up
from tests.interop.helpers import call, logit_gap, opened, refusal, their_model
from tests.model.recipes.helpers import CONTEXT, EXAMPLES, PIPELINE, SEQUENCE, SHORT, TENSOR
from tests.ranks import REFERENCE, recorded, train

LORA = EXAMPLES / "lora.py"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FEW_STEPS = "--train-iters 3 --lr-decay-iters 3 --lr 0.03 --eval-iters 0"


def edited(folder, old, new):
    """A copy of the example with one change."""
    text = LORA.read_text()
    assert old in text
    path = folder / "lora.py"
    path.write_text(text.replace(old, new))
    return path


def on_every_linear_layer(folder):
    return edited(folder, '["attention.*"]', '["*"]')


def tuned(name, recipe, flags="", ranks=1):
    return train(f"{recorded(name)['flags']} {FEW_STEPS} --recipe {recipe} {flags}", ranks)


@pytest.mark.parametrize("name", ["gpt2", "llama_blend", "deepseek"])
def test_the_export_has_the_adapters_merged_and_gives_the_runs_logits(name, tmp_path, capsys):
    recipe = on_every_linear_layer(tmp_path)
    run = tuned(name, recipe, f"--save {tmp_path}/run").succeeded()
    assert run.losses[1] == pytest.approx(recorded(name)["steps"][0]["lm_loss"], abs=1e-4)
    assert "; exports to " in run.stdout
    tensors = read(tmp_path / "run", 3).manifest.tensors
    assert all((".adapter." in key) == bool(tensor["rule"]) for key, tensor in tensors.items())

    export = ["--load", tmp_path / "run", "--to-hf", tmp_path / "export"]
    assert "give --recipe" in refusal(convert_checkpoint, capsys, *export)
    call(convert_checkpoint, capsys, *export, "--recipe", recipe)
    ours = opened(load=tmp_path / "run", recipe=(recipe,)).model()
    source = REFERENCE / recorded(name)["flags"].split()[1]
    assert logit_gap(ours, their_model(tmp_path / "export")) < 1e-4
    assert logit_gap(ours, their_model(source)) > 0.05


@pytest.mark.parametrize(
    ("name", "ranks", "layout"),
    [
        ("gpt2", 2, TENSOR),
        pytest.param("llama_blend", 4, f"{CONTEXT} --use-torch-fsdp2", marks=pytest.mark.slow),
        pytest.param("deepseek", 4, f"{SEQUENCE} {PIPELINE}", marks=pytest.mark.slow),
    ],
)
def test_adapters_on_every_linear_layer_train_alike_on_any_layout(name, ranks, layout, tmp_path):
    recipe = on_every_linear_layer(tmp_path)
    alone = tuned(name, recipe).succeeded()
    split = tuned(name, recipe, layout, ranks).succeeded()
    assert split.losses == pytest.approx(alone.losses, abs=1e-4)
    assert split.figures("grad norm") == pytest.approx(alone.figures("grad norm"), abs=2e-3)


@pytest.mark.slow
def test_a_sharded_run_in_bf16_keeps_the_imported_weights_and_exports(tmp_path, capsys):
    flags = f"--bf16 --use-torch-fsdp2 --log-layers --save {tmp_path}/run"
    tuned("llama_blend", LORA, flags, 2).succeeded()
    export = ["--load", tmp_path / "run", "--to-hf", tmp_path / "export", "--recipe", LORA]
    call(convert_checkpoint, capsys, *export)
    source = their_model(REFERENCE / "tiny_llama").bfloat16().float().state_dict()
    for name, weight in their_model(tmp_path / "export").state_dict().items():
        assert torch.equal(weight, source[name]) == ("self_attn" not in name), name


def test_an_adapter_whose_merged_weight_is_not_its_function_is_not_exported(tmp_path, capsys):
    recipe = edited(tmp_path, "self.down(x) *", "self.down(x).relu() *")
    tuned("gpt2", recipe, f"--save {tmp_path}/run").succeeded()
    export = ["--load", tmp_path / "run", "--to-hf", tmp_path / "export", "--recipe", recipe]
    assert "other outputs than its forward" in refusal(convert_checkpoint, capsys, *export)
    edited(tmp_path, '"attention.*"', '"attention.qkv"')
    assert "attention.output.adapter" in refusal(convert_checkpoint, capsys, *export)
    assert not (tmp_path / "export" / "model.safetensors").exists()


def test_adapters_keep_the_cache_and_batches_in_16_bits_unless_they_mix_tokens(tmp_path):
    tuned("llama_blend", LORA, f"--save {tmp_path}/run").succeeded()
    mixing = edited(tmp_path, "self.down(x) *", "self.down(x).cumsum(0) *")
    for dtype in ("bf16", "fp16"):
        model = api.load(tmp_path / "run", recipe=LORA, dtype=dtype, device="cpu")
        assert can_cache(model) and state_layout(model) is not None
        assert not can_cache(api.load(tmp_path / "run", recipe=mixing, dtype=dtype, device="cpu"))


def test_targets_that_match_no_layer_are_refused(tmp_path):
    recipe = edited(tmp_path, '"attention.*"', '"q_proj"')
    train(f"{SHORT} --recipe {recipe}").refused("*.adapter.*", "blocks.N.attention.qkv.weight")


def test_adapters_go_on_the_model_of_another_recipe(tmp_path, capsys):
    geglu = EXAMPLES / "geglu.py"
    both = ["--recipe", str(geglu), str(on_every_linear_layer(tmp_path))]
    train(f"{SHORT} --recipe {geglu} --save {tmp_path}/base").succeeded()
    flags = f"--pretrained-checkpoint {tmp_path}/base --save {tmp_path}/run"
    train(f"{SHORT} {' '.join(both)} {flags}").succeeded()
    name = "blocks.0.attention.qkv.weight"
    base, run = (whole_tensor(read(tmp_path / x, 4), name) for x in ("base", "run"))
    assert torch.equal(base, run)
    assert call(generate, capsys, "--load", tmp_path / "run", *both, "--prompt", 1).startswith("1")

    export = ["--load", tmp_path / "run", "--to-hf", tmp_path / "export", *both]
    assert "no model with the parts" in refusal(convert_checkpoint, capsys, *export)
    untuned = ["--load", tmp_path / "base", *both, "--prompt", 1]
    assert "adapter" in refusal(generate, capsys, *untuned)


def test_flags_that_adapters_leave_without_effect_are_reported(tmp_path, capsys):
    run = tuned("gpt2", LORA, "--qk-clip").succeeded()
    assert "--qk-clip has no effect on frozen weights" in run.stdout + run.stderr
    train(f"{recorded('gpt2')['flags']} {FEW_STEPS} --save {tmp_path}/run").succeeded()
    export = ["--load", tmp_path / "run", "--to-hf", tmp_path / "export", "--recipe", LORA]
    assert convert_checkpoint.main(list(map(str, export))) == 0
    assert "no adapters to merge" in "".join(capsys.readouterr())


def sizes_by_inode(folder):
    return {path.stat().st_ino: path.stat().st_size for path in folder.iterdir()}


@pytest.mark.skipif(not os.environ.get("MEGATRON_LITE_HUB_TESTS"), reason="downloads 270 MB")
def test_a_real_model_saves_little_and_its_export_gives_its_logits(tmp_path, capsys):
    tokenizer = f"--tokenizer-type HuggingFaceTokenizer --tokenizer-model {SMOL}"
    data = dataset_of(made_up(12), tmp_path / "chat", tokenizer, template="")
    run = tmp_path / "run"
    flags = f"""--init-from-hf {SMOL} --recipe {LORA} --sft --data-path {data} --split 1
        --seq-length 128 --micro-batch-size 1 --train-iters 3 --lr 0.001 --eval-iters 0
        --save {run} --save-interval 1 --device cpu --no-compile"""
    pretrain_gpt.main(flags.split())
    first = sizes_by_inode(run / "iter_0000001")
    last = sizes_by_inode(run / "iter_0000003")
    written = sum(last[inode] for inode in last.keys() - first.keys())

    call(convert_checkpoint, capsys, "--load", run, "--to-hf", tmp_path / "hf", "--recipe", LORA)
    ours = opened(load=run, recipe=(LORA,)).model()
    to_export = logit_gap(ours, their_model(tmp_path / "hf"))
    to_source = logit_gap(ours, their_model(SMOL))
    with capsys.disabled():
        print(f"\nbytes of the first save: {sum(first.values()):,}; of a later one: {written:,}")
        print(f"logits differ from the export's by {to_export:.1e}, the source's {to_source:.1e}")
    assert written < 0.02 * sum(first.values())
    assert to_export < 1e-3 < 0.1 < to_source
