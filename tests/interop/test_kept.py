"""An export keeps what its source said, but for what the run changed, and serves other loaders."""

import json
import shutil

import pytest

from megatron_lite.interop.huggingface.configuration import dropout_config, from_config, to_config
from megatron_lite.interop.huggingface.families import FAMILIES
from megatron_lite.interop.huggingface.kept_files import SourceFiles, read_kept_files
from megatron_lite.interop.huggingface.merging import merged_config
from megatron_lite.interop.huggingface.tokenizer_files import tokenizer_files
from megatron_lite.messages import UserError
from megatron_lite.tokenizer.hub import ModelFolder
from megatron_lite.tools import average_checkpoints, convert_checkpoint
from tests.interop.helpers import (
    LLAMA,
    add_tokenizer,
    call,
    change_config,
    copy_model,
    least_config,
    logit_gap,
    opened,
    refusal,
    their_model,
    transformers,
)
from tests.interop.random_models import saved_model
from tests.models import settings_of
from tests.ranks import REFERENCE, train
from tests.tokenizer.helpers import make

STEP = "--mock-data --seq-length 16 --micro-batch-size 2 --train-iters 1 --lr 0 --eval-iters 0"
SAMPLING = {"do_sample": True, "temperature": 0.6, "eos_token_id": [7, 2], "pad_token_id": 0}
TEMPLATES = {name: "{{ messages[0].content }}" + name for name in ("default", "tool_use", "terse")}


def read(path):
    return json.loads(path.read_text())


@pytest.fixture
def source(tmp_path):
    """A Llama with all that a publisher puts beside one, and a tokenizer like Llama 2's."""
    folder = shutil.copytree(REFERENCE / "tiny_llama", tmp_path / "model")
    change_config(folder, bos_token_id=1, eos_token_id=[2, 7], lab={"batch": 3})
    with (folder / "tokenizer.model").open("wb") as file:
        pytest.importorskip("sentencepiece").SentencePieceTrainer.train(
            input=REFERENCE / "b.jsonl",
            model_writer=file,
            vocab_size=380,
            model_type="bpe",
            byte_fallback=True,
            minloglevel=2,
            normalization_rule_name="identity",
        )
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<turn>"], special_tokens=True)
    tokenizer.chat_template = TEMPLATES
    tokenizer.save_pretrained(folder)
    (folder / "special_tokens_map.json").write_text('{"eos_token": {"content": "</s>"}}')
    (folder / "generation_config.json").write_text(json.dumps(SAMPLING))
    for name in ("LICENSE.txt", "USE_POLICY.md", "README.md", "modeling_own.py"):
        (folder / name).write_text(f"the text of {name}")
    return folder


def exported(run, capsys, *words):
    call(convert_checkpoint, capsys, "--load", run, "--to-hf", run.parent / "export", *words)
    return run.parent / "export"


def test_all_survives_a_resume_a_new_run_and_a_mean_when_the_source_is_gone(
    source, tmp_path, capsys
):
    first = f"{STEP} --train-iters 2 --save {tmp_path}/first"
    train(f"--init-from-hf {source} {first} --exit-interval 1").succeeded()
    moved = source.rename(tmp_path / "elsewhere")
    train(f"{first} --load {tmp_path}/first").succeeded()
    steps = "--train-iters 2 --save-interval 1"
    train(
        f"{STEP} {steps} --pretrained-checkpoint {tmp_path}/first --save {tmp_path}/b"
    ).succeeded()
    shutil.rmtree(tmp_path / "first")
    call(
        average_checkpoints, capsys, "--load", tmp_path / "b", "--last", 2, "--save", tmp_path / "c"
    )
    export = exported(tmp_path / "c", capsys)

    assert read(moved / "config.json").items() <= read(export / "config.json").items()
    assert SAMPLING.items() <= read(export / "generation_config.json").items()
    for name in ("tokenizer.model", "special_tokens_map.json", "LICENSE.txt", "USE_POLICY.md"):
        assert (export / name).read_bytes() == (moved / name).read_bytes()
    assert (export / "README.source.md").read_text() == "the text of README.md"
    assert not list(export.glob("*.py"))
    assert transformers.AutoTokenizer.from_pretrained(export).chat_template == TEMPLATES
    added = read(export / "tokenizer_config.json")["added_tokens_decoder"]
    assert added["380"]["content"] == "<turn>"

    (tmp_path / "c/iter_0000002/source.LICENSE.txt").write_text("another")
    words = "--load", tmp_path / "c", "--to-hf", export
    assert convert_checkpoint.main(list(map(str, words))) == 1
    assert "source.LICENSE.txt is damaged" in "".join(capsys.readouterr())


def test_nothing_is_left_that_contradicts_what_the_run_changed(source, tmp_path, capsys):
    change_config(source, auto_map={"AutoModel": "modeling_own.Own"}, max_sequence_length=32)
    settings = read(source / "tokenizer_config.json") | {"model_max_length": 32}
    (source / "tokenizer_config.json").write_text(json.dumps(settings))
    (source / "generation_config.json").write_text('{"max_length": 32}')
    (tmp_path / "own.jinja").write_text(
        "{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    changes = "--rotary-base 50000 --max-position-embeddings 64 --attention-dropout 0.5"
    flags = f"--init-from-hf {source} {STEP} {changes} --chat-template {tmp_path}/own.jinja"
    train(f"{flags} --save {tmp_path}/run").succeeded()
    export = exported(tmp_path / "run", capsys)
    assert logit_gap(opened(load=tmp_path / "run").model(), their_model(export)) < 1e-4

    config = read(exported(tmp_path / "run", capsys, "--dtype", "bf16") / "config.json")
    assert not {"rope_parameters", "auto_map"} & config.keys()
    assert config["dtype"] == config["torch_dtype"] == "bfloat16"
    assert (config["rope_theta"], config["attention_dropout"]) == (50000, 0.5)
    assert config["lab"] == {"batch": 3}
    assert read(export / "generation_config.json")["max_length"] == 64
    assert read(export / "tokenizer_config.json")["model_max_length"] == 64
    assert config["max_sequence_length"] == 64
    assert transformers.AutoTokenizer.from_pretrained(export).chat_template == {
        "default": (tmp_path / "own.jinja").read_text(),
        "terse": TEMPLATES["terse"],
    }


def test_a_changed_end_token_is_changed_in_every_file(source):
    files, ids = tokenizer_files(make("HuggingFaceTokenizer", source).ending_with(380))
    assert ids["eos_token_id"] == 380
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        assert json.loads(files[name])["eos_token"] == "<turn>"


def test_a_bare_sentencepiece_model_is_exported_with_its_rules(source):
    files, _ = tokenizer_files(make("SentencePieceTokenizer", source / "tokenizer.model"))
    assert files["tokenizer.model"] == (source / "tokenizer.model").read_bytes()
    settings = json.loads(files["tokenizer_config.json"])
    assert (settings["add_bos_token"], settings["add_prefix_space"]) == (False, True)


def test_a_mistral_without_a_window_stays_a_mistral(tmp_path, capsys):
    folder = copy_model("tiny_llama", tmp_path)
    change_config(folder, model_type="mistral", sliding_window=None)
    run = train(f"--init-from-hf {folder} {STEP} --save {tmp_path}/run").succeeded()
    assert "exports to MistralForCausalLM" in run.stdout
    assert type(their_model(exported(tmp_path / "run", capsys))).__name__ == "MistralForCausalLM"


def test_an_earlier_models_shards_and_templates_do_not_hide_the_export(run, source, capsys):
    hiding = [source / "model.safetensors.index.json", source / "model-00001-of-00001.safetensors"]
    for path in hiding:
        path.touch()
    words = "--load", run, "--to-hf", source
    assert "never overwritten" in refusal(convert_checkpoint, capsys, *words)
    call(convert_checkpoint, capsys, *words, "--overwrite")
    assert not any(path.exists() for path in hiding)
    assert not transformers.AutoTokenizer.from_pretrained(source).chat_template


def written_for(config, flags=None):
    """The config.json of an export of this source, after a run that changed these flags."""
    family, architecture = from_config(config)
    changed = type(architecture)(**vars(architecture) | (flags or {}))
    return merged_config(to_config(changed, None, family.model_type)[1], config)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_each_key_of_an_unchanged_model_stays_as_transformers_wrote_it(model_type):
    said = json.loads(
        transformers.AutoConfig.for_model(**least_config(model_type)).to_json_string()
    )
    written = written_for(said)
    if "num_nextn_predict_layers" in said:
        assert written["num_nextn_predict_layers"] == 0
        del said["num_nextn_predict_layers"]
    assert said.items() <= written.items()


def test_a_key_that_hides_another_or_leans_on_a_changed_one_goes_with_it():
    said = read(REFERENCE / "tiny_llama/config.json")
    said["rope_parameters"] |= {"rope_type": "yarn", "factor": 2.0}  # from a context of 32
    written = written_for(said, {"max_position_embeddings": 64})
    assert "rope_parameters" not in written
    assert written["rope_scaling"]["original_max_position_embeddings"] == 32

    said = {"model_type": "gpt2", "max_position_embeddings": 8, "n_ctx": 1024, "embd_pdrop": 0.3}
    written = written_for(said)
    assert written["n_ctx"] == written["n_positions"] == written["max_position_embeddings"] == 8


def test_a_changed_rate_of_dropout_is_changed_under_each_of_its_keys():
    said = read(REFERENCE / "tiny_gpt2/config.json") | {"embd_pdrop": 0.1, "resid_pdrop": 0.1}
    family, config = to_config(from_config(said)[1])
    written = merged_config(config | dropout_config({"hidden_dropout": 0.3}, family), said)
    assert written["embd_pdrop"] == written["resid_pdrop"] == 0.3


def test_an_upcycled_model_loses_the_keys_of_its_old_class():
    said = read(REFERENCE / "tiny_llama/config.json") | {"sliding_window": 5}
    architecture = settings_of(f"{LLAMA} --num-experts 4").architecture
    written = merged_config(to_config(architecture, None, "llama")[1], said)
    assert (written["model_type"], written["sliding_window"]) == ("mixtral", None)
    assert "mlp_bias" not in written and written["initializer_range"] == 0.02


def test_a_deepseek_names_its_router_whatever_its_source_said():
    said = read(REFERENCE / "tiny_deepseek/config.json")
    for written in (to_config(from_config(said)[1])[1], written_for(said | {"topk_method": "a"})):
        assert (written["scoring_func"], written["topk_method"]) == ("sigmoid", "noaux_tc")


def test_a_gpt2_from_scratch_has_n_ctx_and_its_vocabulary_files(run, tmp_path, capsys):
    call(convert_checkpoint, capsys, "--load", run, "--to-hf", tmp_path)
    config = read(tmp_path / "config.json")
    assert config["n_ctx"] == config["n_positions"]
    for name in ("vocab.json", "merges.txt"):
        assert (tmp_path / name).read_bytes() == (REFERENCE / name).read_bytes()


def test_no_link_out_of_the_folder_and_no_huge_file_is_carried_along(source, tmp_path, capsys):
    private = tmp_path / "private.json"
    private.write_text('{"note": "for my eyes only"}')
    for name in ("NOTICE", "README.md", "generation_config.json", "tekken.json"):
        (source / name).unlink(missing_ok=True)
        (source / name).symlink_to(private)
    (source / "COPYING").symlink_to("LICENSE.txt")
    (source / "LICENSE.pdf").write_bytes(bytes(2**24 + 1))
    run = train(f"--init-from-hf {source} {STEP} --save {tmp_path}/run").succeeded()
    for name in ("NOTICE", "LICENSE.pdf", "tekken.json"):
        assert f"an export will lack {source / name}" in run.stdout + run.stderr

    export = exported(tmp_path / "run", capsys)
    assert (export / "COPYING").read_text() == "the text of LICENSE.txt"
    for path in [*export.iterdir(), *(tmp_path / "run").glob("iter_*/*")]:
        assert b"my eyes" not in path.read_bytes()


def test_a_private_file_does_not_pass_for_a_chat_template(source, tmp_path):
    (tmp_path / "private").write_text("for my eyes only")
    (source / "additional_chat_templates/own.jinja").symlink_to(tmp_path / "private")
    with pytest.raises(UserError, match="is a link to a file that is no Jinja template"):
        make("HuggingFaceTokenizer", source)
    (tmp_path / "private").write_text(TEMPLATES["terse"])
    assert make("HuggingFaceTokenizer", source).own_template == TEMPLATES["default"]


def test_the_links_of_the_hubs_cache_are_followed(source, tmp_path):
    snapshot = tmp_path / "models--lab--model/snapshots/abc"
    snapshot.mkdir(parents=True)
    (snapshot / "LICENSE").symlink_to(source / "LICENSE.txt")
    kept = read_kept_files(ModelFolder(snapshot), {})
    assert kept["source.LICENSE"] == b"the text of LICENSE.txt"


def test_the_number_of_licences_is_bounded(tmp_path):
    for number in range(40):
        (tmp_path / f"LICENSE-{number}").touch()
    assert len(SourceFiles.of(read_kept_files(ModelFolder(tmp_path), {})).documents) == 16


def test_another_tokenizers_files_are_not_exported_for_lying_in_the_same_folder(source):
    (source / "tokenizer.json").rename(source / "mine.json")
    files, _ = tokenizer_files(make("HuggingFaceTokenizer", source / "mine.json"))
    assert "tokenizer.model" not in files


def test_a_tokenizer_class_that_the_source_overruled_does_not_return(tmp_path):
    """Qwen3.5 names Qwen2's class, and its text model is exported under another model type."""
    source = tmp_path / "source"
    source.mkdir()
    add_tokenizer(source)
    settings = read(source / "tokenizer_config.json") | {"tokenizer_class": "Qwen2Tokenizer"}
    (source / "tokenizer_config.json").write_text(json.dumps(settings))
    (source / "config.json").write_text('{"model_type": "qwen3_5"}')
    files, _ = tokenizer_files(make("HuggingFaceTokenizer", source))
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "config.json").write_text('{"model_type": "qwen3_5_text"}')

    for folder in (source, tmp_path):
        splitter = transformers.AutoTokenizer.from_pretrained(
            folder
        ).backend_tokenizer.pre_tokenizer
        assert len(splitter.pre_tokenize_str("हिन्दी")) == 1


def test_qwen3_5s_moe_refuses_a_tokenizer_of_other_rules_unless_it_is_its_own(tmp_path, capsys):
    source = tmp_path / "model"
    saved_model("qwen3_5_moe_text", source)
    forced = transformers.AutoTokenizer.from_pretrained(source).backend_tokenizer.to_str().encode()
    assert FAMILIES["qwen3_5_moe_text"].forced_rules.are_followed_by(forced)

    run = train(f"--init-from-hf {source} {STEP} --save {tmp_path}/own").succeeded()
    assert "mismatch" not in run.stdout
    words = "--load", tmp_path / "own", "--to-hf", tmp_path / "export"
    assert "as it did for the source" in call(convert_checkpoint, capsys, *words)

    other = read(source / "tokenizer.json") | {"normalizer": {"type": "NFKC"}}
    (tmp_path / "other.json").write_text(json.dumps(other))
    flags = f"--tokenizer-model {tmp_path}/other.json --save {tmp_path}/other"
    run = train(f"--init-from-hf {source} {STEP} {flags}").succeeded()
    assert "only with --allow-tokenizer-mismatch" in run.stdout
    words = "--load", tmp_path / "other", "--to-hf", tmp_path / "second"
    assert "would give other ids" in refusal(convert_checkpoint, capsys, *words)
    call(convert_checkpoint, capsys, *words, "--allow-tokenizer-mismatch")
