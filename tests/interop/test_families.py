"""The table of families: a record is all that a family needs, with transformers' defaults."""

import json
import sys

import pytest
import torch

from megatron_lite.arguments.model_spec import architecture_of, model_spec
from megatron_lite.checkpoint.find import open_checkpoint
from megatron_lite.interop.huggingface.configuration import from_config, to_config
from megatron_lite.interop.huggingface.export import export
from megatron_lite.interop.huggingface.families import FAMILIES, common
from megatron_lite.interop.huggingface.family import ASK_TRANSFORMERS, Family
from megatron_lite.interop.huggingface.source import HubModel
from megatron_lite.interop.huggingface.tensor_names import TensorNames
from megatron_lite.messages import UserError
from tests.interop.helpers import (
    FILES,
    LLAMA,
    SHORT_RUN,
    logit_gap,
    opened,
    their_model,
    transformers,
)
from tests.models import settings_of
from tests.ranks import REFERENCE, train

GEMMA_1 = Family(
    model_type="gemma",
    class_name="GemmaForCausalLM",
    suits=lambda model: model.is_rotary and model.scale_embeddings,
    keys={
        **common.LLAMA_KEYS,
        "head_dim": ASK_TRANSFORMERS,
        "hidden_act": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
    },
    required={"attention_bias": False},
    flags={**common.LLAMA_FLAGS, "apply_layernorm_1p": True, "scale_embeddings": True},
    tensors=TensorNames(common.LLAMA_MODULES),
)
GEMMA_1_FLAGS = f"{LLAMA.replace('swiglu', 'geglu')} --scale-embeddings"
GEMMA_3_FLAGS = f"{GEMMA_1_FLAGS} --norm-placement both --qk-layernorm"
SMALL_SIZES = {
    "vocab_size": 384,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
}


def test_one_new_record_exports_and_imports_a_new_family(monkeypatch, tmp_path):
    train(f"{SHORT_RUN} {FILES} {GEMMA_1_FLAGS} --save {tmp_path}/run").succeeded()
    monkeypatch.setitem(FAMILIES, "gemma", GEMMA_1)
    export(open_checkpoint(tmp_path / "run", None), tmp_path / "out")
    theirs = their_model(tmp_path / "out")
    assert type(theirs).__name__ == "GemmaForCausalLM"
    assert logit_gap(opened(load=tmp_path / "run").model(), theirs) < 1e-4
    assert logit_gap(opened(init_from_hf=str(tmp_path / "out")).model(), theirs) < 1e-4
    # The new record suits a Gemma 3 too, and does not take it from its own class.
    assert to_config(settings_of(GEMMA_3_FLAGS).architecture)[0].model_type == "gemma3_text"


@pytest.mark.parametrize("model_type", FAMILIES)
def test_each_default_that_a_record_spells_out_is_transformers(model_type):
    theirs = transformers.AutoConfig.for_model(model_type).to_dict()
    for key, default in FAMILIES[model_type].keys.items():
        # None leaves the value to be derived. `test_absent_keys_...` checks that, and RoPE's keys.
        if key in theirs and default is not ASK_TRANSFORMERS and default is not None:
            assert default == theirs[key], key


@pytest.mark.parametrize("path", sorted(REFERENCE.glob("tiny_*/config.json")), ids=str)
def test_a_saved_config_is_read_and_written_without_transformers(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    to_config(HubModel.open(str(path.parent)).architecture)


def test_a_config_that_lacks_a_size_names_it_where_transformers_is_absent(monkeypatch, tmp_path):
    config = json.loads((REFERENCE / "tiny_llama/config.json").read_text())
    del config["vocab_size"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert HubModel.open(str(tmp_path)).architecture.vocabulary == 32000
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match="without vocab_size needs transformers"):
        HubModel.open(str(tmp_path))


@pytest.mark.parametrize(
    ("flags", "model_type"),
    [
        (f"{LLAMA} --window-size 2,0 --window-rotary-base 50", "mistral"),
        (f"{LLAMA} --window-size 2,0 --window-rotary-base 50 --use-rope-scaling", "mistral"),
        (f"{LLAMA} --window-size 2,0 --window-rotary-base 50 --num-experts 4", "mixtral"),
        (f"{GEMMA_3_FLAGS} --window-size 2,0 --window-rotary-base 50", "gemma3_text"),
    ],
)
def test_flags_that_no_layer_reads_do_not_change_an_export(flags, model_type):
    """The start summary asks with a run's flags, and the export with its checkpoint's spec."""
    of_flags = settings_of(flags).architecture
    family, config = to_config(of_flags)
    assert family.model_type == model_type
    assert (config["rope_theta"], config["rope_scaling"]) == (50, None)
    assert config == to_config(architecture_of(model_spec(of_flags)))[1]


def test_a_hub_gemma_whose_layers_all_slide_comes_back_as_the_same_function():
    given = {"model_type": "gemma3_text", **SMALL_SIZES, "sliding_window": 3}
    given["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    _, written = to_config(from_config(given)[1])
    del written["architectures"]

    logits = []
    for config in (given, written):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(**config, initializer_range=0.3)
        assert set(config.layer_types) == {"sliding_attention"}
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        logits.append(model(torch.arange(12).unsqueeze(0)).logits)
    assert torch.equal(*logits)


def test_sliding_layers_with_scaled_rope_are_no_gemma():
    flags = f"{GEMMA_3_FLAGS} --window-size 2,0 --rotary-seq-len-interpolation-factor 8"
    with pytest.raises(UserError, match="with --rotary-seq-len-interpolation-factor 8"):
        to_config(settings_of(flags).architecture)
