"""A Hugging Face folder means what transformers takes it to mean, both ways."""

import base64
import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.interop.huggingface.configuration import from_config
from megatron_lite.interop.huggingface.families import FAMILIES
from megatron_lite.messages import UserError
from megatron_lite.tokenizer import huggingface
from megatron_lite.tokenizer.bpe import bytes_of
from megatron_lite.tools import convert_checkpoint, generate, preprocess
from megatron_lite.training.settings import read_settings
from tests.interop.helpers import call, least_config, logit_gap, opened, transformers
from tests.ranks import REFERENCE, train
from tests.tokenizer.helpers import from_hub, make

tokenizers = pytest.importorskip("tokenizers")
END, TEXT = "<|endoftext|>", "the  king's 1234 café\n"
NEW_MODEL = "--num-layers 1 --hidden-size 32 --num-attention-heads 4"
ONE_STEP = "--seq-length 16 --micro-batch-size 2 --train-iters 1 --lr 0 --eval-iters 0"


def put(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def token(content, special=True):
    return {"content": content, "special": special, "normalized": False}


def write_tokenizer(folder, *special, start=None, **settings):
    files = (str(REFERENCE / name) for name in ("vocab.json", "merges.txt"))
    model = tokenizers.ByteLevelBPETokenizer.from_file(*files)
    model.add_special_tokens([END, *special])
    if start:
        model.post_processor = tokenizers.processors.TemplateProcessing(
            f"{start} $A", special_tokens=[(start, model.token_to_id(start))]
        )
    model.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END} | settings
    put(folder, tokenizer_config=settings)


def assert_same(source):
    ours, theirs = make("HuggingFaceTokenizer", source), their_tokenizer(source)
    text = TEXT.join(["", *theirs.get_added_vocab(), ""])
    assert (ours.vocab_size, ours.eod) == (len(theirs), theirs.eos_token_id)
    for special in (False, True):
        ids = theirs.encode(text, add_special_tokens=False, split_special_tokens=not special)
        assert ours.encode(text, special) == ids
    return ours


def their_tokenizer(source):
    return transformers.AutoTokenizer.from_pretrained(source)


@pytest.fixture
def folder(tmp_path):
    """The reference Llama, with a tokenizer."""
    write_tokenizer(shutil.copytree(REFERENCE / "tiny_llama", tmp_path / "model"))
    return tmp_path / "model"


def change(folder, without=(), **values):
    config = json.loads((folder / "config.json").read_text()) | values
    put(folder, config={key: value for key, value in config.items() if key not in without})


def flags_of(folder):
    return f"--tokenizer-type HuggingFaceTokenizer --tokenizer-model {folder}"


def dataset(folder, capsys, flags=""):
    words = f"--input {REFERENCE}/b.jsonl --output-prefix {folder.parent}/b --append-eod {flags}"
    call(preprocess, capsys, *f"{words} {flags_of(folder)}".split())
    return f"--data-path {folder.parent}/b_text_document"


def exported(flags, tmp_path, capsys):
    shutil.rmtree(tmp_path / "run", ignore_errors=True)
    train(f"{flags} {ONE_STEP} --save {tmp_path}/run").succeeded()
    call(convert_checkpoint, capsys, "--load", tmp_path / "run", "--to-hf", tmp_path / "export")
    return tmp_path / "export"


@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "google-t5/t5-small",
        "FacebookAI/roberta-base",
        "openai/whisper-tiny",
    ],
)
def test_real_tokenizers(name):
    from_hub(name, "tokenizer.json")
    assert_same(name)


def test_added_tokens_count_wherever_they_are_declared(folder, tmp_path, capsys):
    decoder = {383: token(END), 384: token("<tool>", False), 385: token("<turn>")}
    write_tokenizer(folder, added_tokens_decoder=decoder, pad_token="<pad>")
    assert (assert_same(folder).vocab_size, assert_same(folder).pad) == (387, 386)
    export = exported(f"{NEW_MODEL} {dataset(folder, capsys)}", tmp_path, capsys)
    assert their_tokenizer(export).get_added_vocab() == their_tokenizer(folder).get_added_vocab()


@pytest.mark.parametrize("settings", [{}, {"added_tokens_decoder": {383: token(END)}}])
def test_the_end_token_where_files_disagree(settings, folder):
    write_tokenizer(folder, "<turn>", **settings)
    put(folder, special_tokens_map={"eos_token": "<turn>"})
    assert assert_same(folder).eod == (383 if settings else 384)


def test_sentencepiece_with_added_tokens(folder, tmp_path, capsys):
    (folder / "tokenizer.json").unlink()
    with (folder / "tokenizer.model").open("wb") as file:
        pytest.importorskip("sentencepiece").SentencePieceTrainer.train(
            input=REFERENCE / "b.jsonl", model_writer=file, vocab_size=340, model_type="bpe",
            byte_fallback=True, minloglevel=2, normalization_rule_name="identity",
        )  # fmt: skip
    settings = {"tokenizer_class": "LlamaTokenizer", "eos_token": "<end>"}
    put(folder, added_tokens={"<begin>": 340, "<end>": 341}, tokenizer_config=settings)
    ours = assert_same(folder)
    assert (ours.vocab_size, ours.eod) == (342, 341)
    export = exported(f"--init-from-hf {folder} {dataset(folder, capsys)}", tmp_path, capsys)
    assert their_tokenizer(export)(TEXT).input_ids == their_tokenizer(folder)(TEXT).input_ids
    assert assert_same(export).fingerprint == ours.fingerprint


def test_a_file_of_base64_ranks(folder, monkeypatch):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    ranks = list(json.loads((REFERENCE / "vocab.json").read_bytes()))[:-1]
    lines = [b"%s %d\r\n" % (base64.b64encode(bytes_of(t)), n) for n, t in enumerate(ranks)]
    write_tokenizer(folder, added_tokens_decoder={383: token("<begin>"), 384: token(END)})
    (folder / "tokenizer.json").unlink()
    (file := folder / "tokenizer.model").write_bytes(b"".join(lines))
    assert assert_same(folder).fingerprint == make("HuggingFaceTokenizer", file).fingerprint
    for kind in ("Llama2Tokenizer", "TikTokenizer"):
        with pytest.raises(UserError, match=r"tiktoken file.*HuggingFaceTokenizer"):
            make(kind, file)


def test_files_from_windows_and_code_of_the_folders_own_change_nothing(folder):
    expected = assert_same(folder).encode(TEXT)
    write_tokenizer(folder, auto_map={"AutoTokenizer": ["own.Own", None]}, tokenizer_class="Own")
    change(folder, model_type="own", auto_map={"AutoConfig": "own.Own"})
    (folder / "own.py").write_text("raise SystemExit('it ran')")
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), "utf-16", newline="\r\n")
    assert make("HuggingFaceTokenizer", folder).encode(TEXT) == expected


def test_what_was_made_under_the_first_releases_reading_goes_on(folder, tmp_path, capsys):
    """It read tokenizer.json alone for the vocabulary."""
    data = dataset(folder, capsys)
    flags = f"{NEW_MODEL} {data} {flags_of(folder)} {ONE_STEP} --lr 0.01 --log-interval 1"
    flags += f" --train-iters 2 --save-interval 1 --save {tmp_path}/run"
    unbroken = train(flags).succeeded().losses
    write_tokenizer(folder, added_tokens_decoder={383: token(END), 384: token("<tool>", False)})
    resumed = train(f"{flags} --load {tmp_path}/run --ckpt-step 1").succeeded()
    assert resumed.losses == {2: unbroken[2]} and "keeps its own" in resumed.stdout
    assert "385 tokens" in train(f"{flags} --save {tmp_path}/new").succeeded().stdout
    files = {path.name: path.read_bytes() for path in folder.glob("tokenizer*")}
    config = TokenizerConfig(tokenizer_type="HuggingFaceTokenizer", tokenizer_model=".")
    assert huggingface.HuggingFaceTokenizer(config, files).vocab_size == 384


@pytest.mark.parametrize("flag", ["", "--tokenizer-hf-include-special-tokens"])
def test_the_export_adds_a_start_token_only_if_the_data_had_one(flag, folder, tmp_path, capsys):
    write_tokenizer(folder, "<s>", start="<s>", bos_token="<s>")
    data = dataset(folder, capsys, flag)
    export = exported(f"{NEW_MODEL} {data} {flags_of(folder)}", tmp_path, capsys)
    plain = make("HuggingFaceTokenizer", folder).encode(TEXT)
    assert their_tokenizer(export)(TEXT).input_ids == [384] * bool(flag) + plain


def test_a_chat_model_keeps_its_template_stop_ids_and_start_token(folder, tmp_path, capsys):
    write_tokenizer(folder, start=END, bos_token=END)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}\n")
    first = int(opened_logits(folder).argmax())
    put(folder, generation_config={"eos_token_id": [first, 383]})
    rates = "--attention-dropout 0.25"
    export = exported(
        f"--init-from-hf {folder} {dataset(folder, capsys)} {rates}", tmp_path, capsys
    )
    before, after = their_tokenizer(folder), their_tokenizer(export)
    assert (after.chat_template, after(TEXT)) == (before.chat_template, before(TEXT))
    assert transformers.GenerationConfig.from_pretrained(export).eos_token_id == [first, 383]
    assert transformers.AutoConfig.from_pretrained(export).attention_dropout == 0.25
    words = "--load", tmp_path / "run", "--temperature", 0, "--prompt", f"a{END}"
    assert call(generate, capsys, *words, "--special-tokens-in-text") == f"a{END}\n"


def opened_logits(folder):
    ids = their_tokenizer(folder)(f"a{END}", return_tensors="pt").input_ids
    return their_model(folder)(ids).logits[0, -1]


def their_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)


def assert_same_logits(folder, theirs=None):
    ours = opened(init_from_hf=str(folder)).model()
    assert logit_gap(ours, theirs or their_model(folder)) < 1e-4
    return ours


def rewrite(folder, edit):
    tensors = edit({name: x.clone() for name, x in load_file(folder / "model.safetensors").items()})
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def test_a_stored_head_beside_a_tied_setting(folder):
    change(folder, tie_word_embeddings=True)
    assert not assert_same_logits(folder).spec.tied_embeddings
    rewrite(folder, lambda w: w | {"lm_head.weight": w["model.embed_tokens.weight"].clone()})
    assert assert_same_logits(folder).spec.tied_embeddings
    rewrite(folder, lambda w: {name: x for name, x in w.items() if "embed" not in name})
    assert assert_same_logits(folder).spec.tied_embeddings


@pytest.mark.parametrize(
    "prefix", ["_orig_mod.", "module._orig_mod.", "base_model.model.", "model."]
)
def test_prefixes_that_wrappers_put_on_names(prefix, folder):
    theirs = their_model(REFERENCE / "tiny_llama")
    rewrite(folder, lambda weights: {prefix + name: x for name, x in weights.items()})
    assert_same_logits(folder, theirs)


@pytest.mark.parametrize(
    "values",
    [
        {"rope_scaling": {"type": "linear", "factor": 4.0}, "rope_theta": 50.0},
        {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}},
        {"rope_scaling": {"type": "yarn", "factor": 4.0}, "original_max_position_embeddings": 8},
        {"rope_scaling": None, "rope_theta": 50.0},
    ],
)
def test_rotary_scaling_under_old_and_new_keys_at_once(values, folder):
    change(folder, rope_parameters={"rope_type": "default", "rope_theta": 200.0}, **values)
    assert_same_logits(folder)


def test_a_config_of_early_2023(folder):
    def widened(x):
        return x.view(2, 8, -1).repeat_interleave(2, 0).flatten(0, 1)

    rewrite(folder, lambda w: w | {n: widened(w[n]) for n in w if "k_proj" in n or "v_proj" in n})
    later = "max_position_embeddings rope_parameters head_dim num_key_value_heads attention_bias"
    change(folder, later.split())
    assert assert_same_logits(folder).spec.context_length == 2048


@pytest.mark.parametrize("model_type", FAMILIES)
def test_absent_keys_take_transformers_defaults(model_type):
    spelled_out = transformers.AutoConfig.for_model(**least_config(model_type)).to_dict()
    if model_type == "deepseek_v3":  # whose own default is a head that its model never reads
        spelled_out.pop("head_dim")
    assert from_config(least_config(model_type)) == from_config(spelled_out)


def test_a_hub_model_grows_to_a_tokenizer_with_more_tokens(folder, tmp_path, capsys):
    (larger := tmp_path / "larger").mkdir()
    write_tokenizer(larger, "<user>", "<assistant>")
    flags = f"--init-from-hf {folder} {dataset(larger, capsys)} --tokenizer-model {larger}"
    weights = load_file(exported(flags, tmp_path, capsys) / "model.safetensors")
    for name, old in load_file(folder / "model.safetensors").items():
        new = old.mean(0).expand(2 * (len(old) == 384), *old.shape[1:])
        torch.testing.assert_close(weights[name], torch.cat([old, new]))


def test_a_hub_model_takes_another_rotation_when_that_is_plainly_meant(folder):
    def rotation(flags):
        words = f"--init-from-hf {folder} --mock-data {ONE_STEP} {flags}".split()
        return read_settings(words, 1).architecture

    assert rotation("--rotary-base 1e6") == replace(rotation(""), rotary_base=1e6)
    assert rotation("--rotary-base 5 --finetune").rotary_base == 5
    change(folder, rope_parameters={"rope_type": "linear", "factor": 2.0})
    stretched = rotation("--rope-type yarn --rotary-scaling-factor 8")
    assert stretched.is_yarn and stretched.stretch == 8


def test_a_run_takes_the_end_token_that_its_data_was_written_with(folder, capsys):
    write_tokenizer(folder, "<turn>")
    data = dataset(folder, capsys)
    put(folder, special_tokens_map={"eos_token": "<turn>"})
    assert read_settings(f"{NEW_MODEL} {ONE_STEP} {data}".split(), 1).tokenizer.eod == 383


def test_a_resumed_run_keeps_the_rotation_that_it_had(folder, tmp_path):
    flags = f"--init-from-hf {folder} --mock-data {ONE_STEP}"
    flags += f" --save {tmp_path}/run --load {tmp_path}/run"
    train(flags).succeeded()
    change(folder, rope_scaling={"type": "linear", "factor": 2.0})
    assert read_settings(flags.split(), 1).architecture.stretch == 1
