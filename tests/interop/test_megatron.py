"""Megatron-LM's own checkpoints: three that Core wrote, and other layouts cut here by its rules."""

import argparse
import os
import pickle
import re
import shutil
from dataclasses import asdict, replace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from megatron_lite.arguments.model_spec import differing_flags, model_spec
from megatron_lite.interop.huggingface.source import HubModel
from megatron_lite.interop.huggingface.weights import HubWeights
from megatron_lite.interop.megatron.checkpoint import MegatronCheckpoint
from megatron_lite.interop.megatron.pickles import unpickle
from megatron_lite.interop.megatron.saved_args import COUNTS
from megatron_lite.interop.megatron.weights import MegatronWeights
from megatron_lite.messages import UserError
from megatron_lite.model.gpt import meta_model
from megatron_lite.model.recipe import NO_RECIPE
from megatron_lite.parallel.parameters import tensors_of
from megatron_lite.parallel.pieces import Piece
from megatron_lite.tools import convert_checkpoint, generate
from tests.ranks import REFERENCE, assert_follows, recorded, train

SAVED = [("llama_dist", "llama_blend"), ("llama_torch", "llama_blend"), ("mixtral_dist", "mixtral")]
TENSOR = "--tensor-model-parallel-size 2 --sequence-parallel"
BARE = """--micro-batch-size 2 --global-batch-size 8 --train-iters 2 --lr 0.003 --eval-iters 0
    --data-path a_text_document --split 90,7,3 --log-interval 1
    --hidden-dropout 0 --attention-dropout 0"""


def flags_of(name):
    return re.sub(r"--init-from-hf \S+", "", recorded(name)["flags"])


@pytest.mark.parametrize(("folder", "name"), SAVED)
@pytest.mark.parametrize(
    ("option", "ranks", "layout"),
    [("--finetune --load", 1, ""), ("--pretrained-checkpoint", 2, TENSOR)],
)
def test_a_run_from_its_weights_is_the_reference_run(folder, name, option, ranks, layout):
    run = train(f"{flags_of(name)} {option} megatron_{folder} {layout} --exit-interval 5", ranks)
    assert_follows(run, name, steps=range(1, 6))
    assert "the optimizer, the schedule and the data all start afresh" in run.stdout


def test_its_flags_are_taken_and_the_same_command_then_goes_on_from_ours(tmp_path):
    flags = f"{BARE} --use-checkpoint-args --finetune --load megatron_mixtral_dist"
    flags += f" --save {tmp_path}"
    first, second = (train(f"{flags} --exit-interval 1").succeeded() for _ in range(2))
    assert first.losses[1] == pytest.approx(recorded("mixtral")["steps"][0]["lm_loss"], abs=1e-4)
    assert list(second.losses) == [2]
    tuned = f"{BARE} --finetune --load {tmp_path} --vocab-file vocab.json --merge-file merges.txt"
    assert "8 experts" in train(f"{tuned} --seq-length 16").succeeded().stdout


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--norm-epsilon 0.5", ["--norm-epsilon 0.5", "has --norm-epsilon 1e-05"]),
        ("--no-initialization --num-query-groups 1", ["--num-query-groups"]),
        ("--ckpt-step 7", ["--ckpt-step asks for", "iter_0000001"]),
        ("--tokenizer-type NullTokenizer --vocab-size 600", ["rows for only 512"]),
    ],
)
def test_flags_that_do_not_fit_it_are_refused(flags, words):
    start = "--finetune --load megatron_llama_dist"
    train(f"{flags_of('llama_blend')} {start} {flags}").refused(*words)


def test_a_run_that_megatron_would_resume_is_refused_with_the_way_to_start_anew():
    run = train(f"{flags_of('llama_blend')} --load megatron_llama_dist --no-load-optim", 2)
    assert not run.refused("megatron_llama_dist", "--finetune").losses


def test_a_conversion_that_has_read_no_data_starts_a_run_with_its_dropout(tmp_path):
    folder = edited(tmp_path, consumed_train_samples=0)
    flags = flags_of("llama_blend").replace("--hidden-dropout 0 --attention-dropout 0", "")
    run = train(f"{flags} --load {folder} --exit-interval 2")
    assert_follows(run, "llama_blend", steps=range(1, 3))


def test_its_multi_token_prediction_is_not_drawn_anew_in_silence(tmp_path):
    folder = edited(tmp_path, mtp_num_layers=1)
    flags = f"{flags_of('llama_blend')} --finetune --load {folder} --mtp-num-layers 1"
    train(flags).refused("multi-token prediction", "remove --mtp-num-layers")


@pytest.mark.parametrize("folder", [folder for folder, _ in SAVED])
def test_it_converts_to_the_model_that_it_was_made_from(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(REFERENCE)
    convert_checkpoint.main(["--load", f"megatron_{folder}", "--to-hf", str(tmp_path)])
    hub = REFERENCE / f"tiny_{folder.split('_')[0]}"
    ours, theirs = (load_file(each / "model.safetensors") for each in (tmp_path, hub))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_it_writes_what_the_model_that_it_was_made_from_writes(monkeypatch, capfd, tmp_path):
    monkeypatch.chdir(REFERENCE)
    convert_checkpoint.main(f"--load megatron_llama_dist --to-hf {tmp_path}".split())
    shutil.copy("tiny_llama/model.safetensors", tmp_path)
    capfd.readouterr()
    texts = []
    for source in ("--load megatron_llama_torch", f"--init-from-hf {tmp_path}"):
        generate.main(f"{source} --prompt the --temperature 0 --max-new-tokens 8".split())
        texts.append(capfd.readouterr().out)
    assert texts[0] == texts[1] != "the\n"


def test_with_nothing_to_take_the_architecture_from_it_says_so(tmp_path):
    train(f"{BARE} --use-checkpoint-args --load {tmp_path}").refused("no whole checkpoint to take")


def test_with_no_tokenizer_at_hand_the_padding_is_converted_too(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    convert_checkpoint.main(["--load", str(REFERENCE / "megatron_llama_dist"), "--to-hf", "hub"])
    assert len(load_file("hub/model.safetensors")["lm_head.weight"]) == 512


def all_of(source, architecture):
    found = {}
    for name, x in tensors_of(meta_model(model_spec(architecture), NO_RECIPE)).items():
        piece = Piece.unsharded(name, torch.empty(x.shape))
        source.fill(Piece(**vars(piece) | {"is_stacked": ".experts." in name}))
        found[name] = piece.tensor
    return found


def read_all(folder, architecture=None):
    saved = MegatronCheckpoint.find(folder, None)
    weights = MegatronWeights(saved, meta_model(saved.spec, NO_RECIPE))
    return all_of(weights, architecture or saved.architecture)


CORE = {
    "attention_norm.": "attention.linear_qkv.layer_norm_", "mlp_norm": "pre_mlp_layernorm",
    ".qkv": ".linear_qkv", ".output": ".linear_proj", "query_norm": "q_layernorm",
    "key_norm": "k_layernorm", "query.norm.": "linear_q_up_proj.layer_norm_",
    "query.down": "linear_q_down_proj", "query.up": "linear_q_up_proj",
    "latent_down": "linear_kv_down_proj", "latent_up": "linear_kv_up_proj",
    "latent_norm": "kv_layernorm", ".up": ".linear_fc1", ".down": ".linear_fc2",
    "shared": "shared_experts", "attention.": "self_attention.", "blocks": "decoder.layers",
    "final_norm": "decoder.final_layernorm", "word_": "embedding.word_",
}  # fmt: skip
OLD = {
    "attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm",
    "qkv": "query_key_value", ".output": ".dense", ".up": ".dense_h_to_4h",
    ".down": ".dense_4h_to_h", "attention.": "self_attention.", "blocks": "encoder.layers",
    "final_norm": "encoder.final_layernorm", "word_": "embedding.word_",
    "position_": "embedding.position_",
}  # fmt: skip


def shard_of(name, x, architecture, rank):
    """Of two tensor ranks."""
    if "mlp.latent" in name:
        return x
    if name.endswith("sinks"):
        return x.chunk(2)[rank]
    if ".qkv." in name:
        groups = architecture.num_query_groups
        sections = architecture.qkv_sections
        x = torch.cat([y.unflatten(0, (groups, -1)) for y in x.split(sections)], 1)
        return x.flatten(0, 1).chunk(2)[rank]
    if re.search(r"mlp.*\.up\.", name) and architecture.is_gated:
        return torch.cat([half.chunk(2)[rank] for half in x.chunk(2)])
    if re.search(r"word_|output_layer", name):
        return torch.cat([x, torch.ones(512 - len(x), x.shape[1])]).chunk(2)[rank]
    if re.search(r"up\.", name):
        return x.chunk(2)[rank]
    return x.chunk(2, 1)[rank] if re.search(r"(attention.output|mlp.*down).weight", name) else x


def save_by_rank(folder, tensors, architecture, names, stages, expert_ranks, expert_key):
    """`stages` has the layers of each virtual chunk of each stage."""
    args = asdict(architecture) | {"padded_vocab_size": 512, "bias_gelu_fusion": True}
    args |= {"pipeline_model_parallel_size": 2, "expert_model_parallel_size": expert_ranks}
    args["moe_layer_freq"] = [int(x) for x in architecture.moe_layer_freq] or 1
    for rank, stage, expert_rank in torch.ones(2, 2, expert_ranks).nonzero().tolist():
        content = {"args": argparse.Namespace(**args), "checkpoint_version": 3.0}
        for chunk, layers in enumerate(stages[stage]):
            state = {}
            for name, whole in tensors.items():
                key, layer = name, re.match(r"blocks\.(\d)", name)
                is_first = "embeddings" in name
                if layer and int(layer[1]) in layers:
                    key = name.replace(layer[1], str(layers.index(int(layer[1]))), 1)
                elif layer or (0 if is_first else 3) not in layers:
                    continue
                for ours, theirs in names.items():
                    key = key.replace(ours, theirs, 1)
                if ".experts." not in name:
                    state[key] = shard_of(name, whole, architecture, rank)
                    continue
                for number, x in enumerate(whole.chunk(expert_ranks)[expert_rank]):
                    state[expert_key(key, number)] = shard_of(name, x, architecture, rank)
            nested = {"language_model": state} if names is OLD else state
            content[f"model{chunk}" if len(stages[stage]) > 1 else "model"] = nested
        place = f"mp_rank_{rank:02}_{stage:03}" + f"_{expert_rank:03}" * (expert_ranks > 1)
        (folder / "release" / place).mkdir(parents=True)
        torch.save(content, folder / "release" / place / "model_optim_rng.pt")
    (folder / "latest_checkpointed_iteration.txt").write_bytes(b"\xef\xbb\xbfrelease\r\n")


def sequential(key, number):
    return key.replace(".experts.", f".experts.local_experts.{number}.")


@pytest.mark.parametrize(
    ("model", "names", "stages", "expert_ranks", "expert_key"),
    [
        ("gpt2", OLD, [[[0], [2]], [[1], [3]]], 1, None),
        ("qwen3_moe", CORE, [[[0, 1, 2]], [[3]]], 2, sequential),
        ("deepseek", CORE, [[[0]], [[1, 2, 3]]], 4, "{}{}".format),
    ],
)
def test_ranks_of_any_layout_are_joined(tmp_path, model, names, stages, expert_ranks, expert_key):
    hub = HubModel.open(str(REFERENCE / f"tiny_{model}"))
    architecture = hub.architecture
    tensors = all_of(HubWeights(hub, architecture), architecture)
    save_by_rank(tmp_path, tensors, architecture, names, stages, expert_ranks, expert_key)
    assert differing_flags(MegatronCheckpoint.find(tmp_path, None).architecture, architecture) == [
        "vocabulary"
    ]
    torch.testing.assert_close(read_all(tmp_path, architecture), tensors, rtol=0, atol=0)
    shutil.rmtree(max((tmp_path / "release").iterdir()))
    with pytest.raises(UserError, match="release"):
        read_all(tmp_path, architecture)


def test_sinks_a_gate_latent_experts_and_a_shared_query_group_are_read(tmp_path):
    architecture = replace(
        HubModel.open(str(REFERENCE / "tiny_qwen3_moe")).architecture,
        softmax_type="learnable",
        attention_output_gate=True,
        moe_latent_size=8,
        num_query_groups=1,
    )
    model = meta_model(model_spec(architecture), NO_RECIPE)
    tensors = {name: torch.randn(x.spec.global_shape) for name, x in model.named_parameters()}
    names = {
        "sinks": "core_attention.softmax_offset",
        "mlp.latent_down": "mlp.fc1_latent_proj",
        "mlp.latent_up": "mlp.fc2_latent_proj",
    }
    save_by_rank(tmp_path, tensors, architecture, names | CORE, [[[0, 1]], [[2, 3]]], 2, sequential)
    torch.testing.assert_close(read_all(tmp_path, architecture), tensors, rtol=0, atol=0)


class Runs:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.system, (f"touch {self.path}",)


def edited(tmp_path, **args):
    folder = shutil.copytree(REFERENCE / "megatron_llama_dist", tmp_path / "theirs")
    theirs = MegatronCheckpoint.find(folder, None).args
    plain = {k: v for k, v in theirs.items() if isinstance(v, int | float | str | None)}
    content = {"args": argparse.Namespace(**plain | args), "checkpoint_version": 3.0}
    torch.save(content, folder / "iter_0000001/common.pt")
    return folder


@pytest.mark.parametrize("name", COUNTS)
def test_a_count_may_be_none(tmp_path, name):
    saved = MegatronCheckpoint.find(edited(tmp_path, **{name: None}), None)
    tokenizer = saved.read_tokenizer({"tokenizer_type": "NullTokenizer", "vocab_size": 383})
    assert tokenizer.vocab_size == 384


def test_a_pickle_that_names_os_system_runs_nothing(tmp_path):
    assert read_all(edited(tmp_path, from_a_fork=Runs(tmp_path / "ran")))
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        assert unpickle(pickle.dumps(Runs(tmp_path / "ran"), protocol)).name == "system"
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ({"qk_l2_norm": True}, "cannot be built here: it has --qk-l2-norm"),
        ({"softmax_type": "learnable"}, "lacks: blocks.0.attention.sinks"),
        ({"enable_gpt_oss": True, "position_embedding_type": "yarn"}, "it has --enable-gpt-oss"),
        ({"hybrid_override_pattern": "M*M-"}, "it has --hybrid-override-pattern"),
        ({"experimental_attention_variant": "gdn"}, "it has --experimental-attention-variant"),
        ({"spec": ["a.module", "mamba_stack_spec"]}, "it has the --spec mamba_stack_spec"),
        ({"hidden_size": "wide"}, "--hidden-size wide is not a whole number"),
        ({"vocab_size": "many"}, "is not as Megatron-LM writes it"),
        ({"encoder_num_layers": 3}, "no place for: blocks.3"),
        ({"qk_layernorm": True}, "lacks: blocks.0.attention.key_norm"),
        ({"ffn_hidden_size": 48}, "do not make up the shape"),
    ],
)
def test_another_model_is_never_taken_for_ours(tmp_path, args, words):
    with pytest.raises(UserError, match=words):
        read_all(edited(tmp_path, **args))


@pytest.mark.parametrize(
    "name",
    ["dist/*/common.pt", "dist/*/.metadata", "dist/*/__1_0.distcp", "torch/*/mp_rank_01/*"],
)
def test_a_file_that_was_cut_short_is_named(tmp_path, name):
    kind, pattern = name.split("/", 1)
    folder = shutil.copytree(REFERENCE / f"megatron_llama_{kind}", tmp_path / "theirs")
    [path] = folder.glob(pattern)
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(UserError, match=re.escape(f"{path} is not as Megatron-LM writes it")):
        read_all(folder)


def test_from_0_19_the_flags_lie_among_the_tensors(tmp_path, capfd):
    folder = shutil.copytree(REFERENCE / "megatron_llama_dist", tmp_path / "run") / "iter_0000001"
    args = dict(MegatronCheckpoint.find(folder.parent, None).args)
    args = {name: x for name, x in args.items() if isinstance(x, int | float | str | None)}
    args |= {"tokenizer_type": "NullTokenizer", "vocab_size": 384, "null_tokenizer_eod_id": None}
    args |= {"vocab_file": None, "merge_file": None}
    (folder / "common.pt").unlink()
    common = {"args": argparse.Namespace(**args), "checkpoint_version": 3.0}
    torch.save([common], part := folder / "__9_0.distcp")
    metadata = dcp.FileSystemReader(folder).read_metadata()
    place = next(iter(metadata.storage_data.values()))
    place = replace(place, relative_path=part.name, offset=0, length=part.stat().st_size)
    metadata.storage_data[dcp.metadata.MetadataIndex("common_state/shard_0_1")] = place
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    old, new = (
        train(f"{BARE} --use-checkpoint-args --finetune --load {load}").succeeded()
        for load in ("megatron_llama_dist", folder.parent)
    )
    assert new.losses == old.losses and "384 tokens" in new.stdout


def test_tools_take_a_tokenizer_that_has_moved_unless_it_is_far_too_small(capfd):
    load = f"--load {REFERENCE}/megatron_llama_dist --prompt 5 --max-new-tokens 1"
    assert generate.main(f"{load} --tokenizer-type NullTokenizer --vocab-size 383".split()) == 0
    assert generate.main(f"{load} --tokenizer-type NullTokenizer --vocab-size 99".split()) == 1
    assert "give the tokenizer that it was trained with" in capfd.readouterr().err
