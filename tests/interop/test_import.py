import hashlib
import json
import re
import shutil
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from safetensors.torch import load_file, save_file

import pretrain_gpt
from megatron_lite.interop.huggingface.configuration import from_config
from megatron_lite.interop.huggingface.source import HubModel
from megatron_lite.interop.huggingface.tokenizer_files import tokenizer_files
from megatron_lite.messages import UserError
from megatron_lite.tokenizer.characters import CharacterTokenizer
from megatron_lite.tokenizer.hub import download
from megatron_lite.tools import generate
from megatron_lite.training.settings import read_settings
from tests.interop.helpers import DATA, FILES, LLAMA, call, logit_gap, opened, refusal, transformers
from tests.ranks import Job, train
from tests.tokenizer.conftest import piece_model, tiny  # noqa: F401
from tests.tokenizer.helpers import make

SIZES = {
    "vocab_size": 400,  # more than the tokenizer has, as in Qwen's models
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
LINEAR = {"rope_type": "linear", "rope_theta": 100.0, "factor": 8.0}
YARN = LINEAR | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
GEMMA3 = {
    "head_dim": 16,
    "sliding_window": 3,
    "layer_types": ["sliding_attention", "full_attention"],
    "query_pre_attn_scalar": 7,
    "final_logit_softcapping": 3.0,
    "rope_parameters": {
        "full_attention": LINEAR,
        "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
    },
}
ONLY_EVALUATE = f"{DATA} --skip-train --eval-iters 1 --global-batch-size 4"


@pytest.fixture
def save(tmp_path, request):
    """Has transformers write a random model in several files, with a tokenizer beside it."""

    def write(model_type, **options):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(model_type, **SIZES | options)
        model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False).eval()
        for parameter in model.parameters():
            parameter.normal_(0, 0.3)
        model.save_pretrained(tmp_path / "model", max_shard_size="60KB")
        for name, content in tokenizer_files(request.getfixturevalue("tiny"))[0].items():
            (tmp_path / "model" / name).write_bytes(content)
        return tmp_path / "model", model

    return write


@pytest.fixture
def gpt2(reference, tmp_path):
    folder = shutil.copytree(reference / "tiny_gpt2", tmp_path / "gpt2")
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(reference / name, folder)
    return folder


@pytest.mark.parametrize(
    "model_type, options",
    [
        ("llama", {"rope_parameters": LLAMA3, "max_position_embeddings": 2**17}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {"head_dim": 16}),
        ("qwen3", {"head_dim": 16, "rope_parameters": YARN}),
        ("llama", {"rope_parameters": YARN | {"truncate": False, "beta_fast": 2.0}}),
        ("llama", {"rope_parameters": LINEAR, "hidden_act": "quick_gelu"}),
        ("mistral", {"sliding_window": 3}),
        ("mistral", {"sliding_window": None, "head_dim": 12}),
        ("olmo2", {}),
        ("gemma3_text", GEMMA3),
    ],
)
def test_sharded_models_of_each_family_give_transformers_logits(model_type, options, save):
    folder, theirs = save(model_type, **options)
    assert len(list(folder.glob("*.safetensors"))) > 1
    assert logit_gap(opened(init_from_hf=str(folder)).model(), theirs) < 1e-4


def test_gemmas_config_is_read_as_transformers_4_wrote_it_too():
    new = transformers.AutoConfig.for_model("gemma3_text", **SIZES | GEMMA3).to_dict()
    old = {
        key: value for key, value in new.items() if key not in ("layer_types", "rope_parameters")
    }
    old |= {"sliding_window_pattern": 2, "rope_theta": 100, "rope_local_base_freq": 30}
    old["rope_scaling"] = {"rope_type": "linear", "factor": 8}
    assert from_config(old) == from_config(new)


def test_a_gemma_whose_layers_all_slide_is_trained_and_resumed(save, tmp_path):
    """Its checkpoint's spec has neither the global base nor its scaling, and config.json has."""
    folder, theirs = save("gemma3_text", **GEMMA3 | {"layer_types": ["sliding_attention"] * 2})
    run = tmp_path / "run"
    flags = f"--init-from-hf {folder} {DATA} --lr 0 --train-iters 2 --eval-iters 0 --log-interval 1"
    flags += f" --save {run} --load {run} --exit-interval 1"
    train(flags).succeeded()
    assert list(train(flags).succeeded().losses) == [2]
    assert logit_gap(opened(load=run).model(), theirs) < 1e-4


def test_a_hub_model_may_be_stretched_for_a_longer_context_but_not_back(save):
    folder, _ = save("llama", rope_parameters=LINEAR)
    flags = f"--init-from-hf {folder} {ONLY_EVALUATE} --rotary-seq-len-interpolation-factor"
    assert read_settings(f"{flags} 16".split(), 1).architecture.stretch == 16
    with pytest.raises(UserError, match="contradicts"):
        read_settings(f"{flags} 4".split(), 1)


def test_yarn_stretches_a_hub_models_own_context_and_is_never_switched_off(save):
    flags = f"--init-from-hf {save('llama')[0]} {ONLY_EVALUATE} --rotary-scaling-factor 8"
    model = read_settings(f"{flags} --rope-type yarn".split(), 1).architecture
    assert model.is_yarn and model.yarn_original_max_position_embeddings == 64
    save("llama", rope_parameters=YARN)
    with pytest.raises(UserError, match="contradicts"):
        read_settings(f"{flags} --rope-type rope".split(), 1)


def test_a_tokenizer_like_gemmas_has_a_start_token_and_one_past_the_last_row(
    save, tmp_path, capsys
):
    tokenizers = pytest.importorskip("tokenizers")
    folder, theirs = save("gemma3_text", vocab_size=385, **GEMMA3)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<bos>", "<image_soft_token>"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<bos> $A", special_tokens=[("<bos>", 384)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    roles = {"bos_token": "<bos>", "eos_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(roles))
    ids = tokenizer.encode("the king").ids
    for _ in range(8):
        ids.append(int(theirs(torch.tensor([ids])).logits[0, -1].argmax()))
    words = "--prompt", "the king", "--max-new-tokens", 8, "--temperature", 0, "--ignore-eod"
    text = call(generate, capsys, "--init-from-hf", folder, *words)
    assert text == tokenizer.decode(ids[1:], skip_special_tokens=False) + "\n"
    flags = "--mock-data --seq-length 8 --micro-batch-size 1 --train-iters 1 --lr 0 --eval-iters 0"
    train(f"--init-from-hf {folder} {flags} --save {tmp_path}/run").succeeded()
    assert call(generate, capsys, "--load", tmp_path / "run", *words).startswith("the king")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"rope_parameters": "yarn"}, "one table"),
        ({"sliding_window": True}, "sliding_window"),
        ({"query_pre_attn_scalar": 0}, "query_pre_attn_scalar"),
        ({"layer_types": ["chunked_attention"] * 2}, "layer_types"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
    ],
)
def test_an_odd_gemma_is_refused_by_its_key(change, words):
    with pytest.raises(ValueError, match=words):
        from_config({"model_type": "gemma3_text"} | SIZES | GEMMA3 | change)


@pytest.fixture
def hub(save):
    """A local server that stands for the hub, with one model, and the requests that it got."""
    folder, requests = save("qwen2")[0], Counter()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests[self.command, self.path] += 1
            path = folder / self.path.rpartition("/")[2]
            is_ours = self.path.startswith("/team/model/resolve/")
            content = path.read_bytes() if is_ours and path.is_file() else b""
            self.send_response(200 if content else 404)
            self.send_header("X-Repo-Commit", "c" * 40)
            self.send_header("ETag", f'"{hashlib.sha1(content).hexdigest()}"')
            self.send_header("Content-Length", len(content))
            if not content and "a plain mirror" not in requests:
                self.send_header("X-Error-Code", "EntryNotFound" if is_ours else "RepoNotFound")
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": folder.parent / "home",
            "HF_HUB_CACHE": folder.parent / "cache",
            "HF_HUB_DISABLE_TELEMETRY": 1,
            "HF_HUB_OFFLINE": 0,
            "no_proxy": "127.0.0.1",
        }
        yield environment, requests
        server.shutdown()


def test_many_ranks_ask_the_hub_once_for_each_file_and_then_never_again(hub):
    environment, requests = hub
    flags = f"--init-from-hf team/model {ONLY_EVALUATE}"
    layout = "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2"
    first = train(f"{flags} {layout}", 4, environment=environment).succeeded()
    assert set(requests.values()) == {1}, requests
    assert any("00002-of" in path for _, path in requests)
    requests.clear()
    again = train(flags, environment=environment).succeeded()
    assert not requests
    assert len(first.evaluations) == 2
    assert again.evaluations == pytest.approx(first.evaluations, abs=1e-5)
    wrong = train(flags.replace("team/model", "team/typo"), environment=environment)
    wrong.refused("team/typo", "check the name")


def test_absent_optional_files_matter_neither_behind_a_mirror_nor_offline(hub):
    environment, requests = hub
    requests["a plain mirror"] = 1
    flags = f"--init-from-hf team/model {ONLY_EVALUATE}"
    first = train(flags, environment=environment).succeeded()
    assert "notice" not in first.stdout
    again = train(flags, environment=environment | {"HF_HUB_OFFLINE": 1}).succeeded()
    assert again.evaluations == first.evaluations


def test_ranks_share_a_download_and_ask_again_for_a_file_that_was_absent(hub, tmp_path):
    environment, requests = hub
    task = download, "team/model", "new.json", "upload it"
    run = Job(1, *task, environment=environment).wait()
    assert "cannot get new.json of team/model" in run.stderr and requests
    (tmp_path / "model/new.json").write_text("{}")
    requests.clear()
    paths = Job(3, *task, environment=environment).wait().succeeded().results
    assert [path.read_text() for path in paths] == ["{}"] * 3
    assert requests["GET", "/team/model/resolve/main/new.json"] == 1, requests


def settings_of(folder, flags=""):
    return read_settings(f"--init-from-hf {folder} {ONLY_EVALUATE} {flags}".split(), 1)


@pytest.mark.parametrize(
    "flags, theirs",
    [
        ("--hidden-size 64", "--hidden-size 32"),
        ("--num-attention-heads 3", "--num-attention-heads 4"),
        ("--num-query-groups 4", "--num-query-groups 2"),
        ("--normalization LayerNorm", "--normalization RMSNorm"),
        ("--rotary-base 5.0", "--rotary-base 10000.0"),
        ("--rotary-interleaved", "no --rotary-interleaved"),
        ("--apply-layernorm-1p", "no --apply-layernorm-1p"),
        ("--add-qkv-bias", "no --add-qkv-bias"),
    ],
)
def test_a_flag_that_contradicts_the_model_is_refused(flags, theirs, reference):
    with pytest.raises(UserError, match=f"{flags} contradicts .* which has {theirs};"):
        settings_of(reference / "tiny_llama", flags)


@pytest.mark.parametrize(
    "flags",
    [
        "--swiglu --group-query-attention --hidden-size 32 --max-position-embeddings 4096",
        "--tokenizer-type HuggingFaceTokenizer",
        "--tokenizer-hf-include-special-tokens",
    ],
)
def test_the_model_supplies_what_agreeing_flags_leave_out(flags, save):
    folder = save("qwen2")[0]
    settings = settings_of(folder, flags)
    assert settings.tokenizer.config.tokenizer_model == str(folder)
    assert (settings.architecture.vocabulary, settings.architecture.num_query_groups) == (400, 2)


def test_a_run_keeps_the_models_spare_rows_without_the_flag(save, tmp_path, capsys):
    folder, run = save("llama")[0], tmp_path / "run"
    steps = f"{DATA} --lr 0.01 --train-iters 2 --eval-iters 1 --log-interval 1"
    unbroken = train(f"--init-from-hf {folder} {steps} --save {run} --save-interval 1").succeeded()
    flags = (
        f"{steps} {LLAMA} --num-layers 2 --hidden-size 32 --num-attention-heads 4 --norm-epsilon "
        "1e-6 --ffn-hidden-size 48 --untie-embeddings-and-output-weights"
    )
    resumed = train(f"{flags} {FILES} --load {run} --ckpt-step 1").succeeded()
    assert resumed.losses == {2: unbroken.losses[2]}
    evaluated = train(f"{flags} {FILES} --load {run} --skip-train").succeeded()
    assert evaluated.results[0].test_loss == unbroken.results[0].test_loss
    tuned = train(f"{flags} {FILES} --pretrained-checkpoint {run}").succeeded()
    assert "400 tokens" in tuned.stdout
    assert call(generate, capsys, "--load", run, "--prompt", "the").startswith("the")
    fewer = "--tokenizer-type NullTokenizer --vocab-size 390"
    train(f"{flags} {fewer} --load {run}").refused("a vocabulary of 400 tokens")


def test_older_folders_supply_their_tokenizers_too(gpt2, request):
    assert settings_of(gpt2).tokenizer.config.vocab_file == gpt2 / "vocab.json"
    shutil.copy(request.getfixturevalue("piece_model"), gpt2 / "tokenizer.model")
    assert settings_of(gpt2).tokenizer.config.tokenizer_type == "Llama2Tokenizer"


def test_no_tokenizer_from_elsewhere_passes_for_one_that_cannot_be_read(gpt2, tmp_path):
    run = f"--init-from-hf {gpt2} {DATA} {FILES} --train-iters 1 --lr 1e-3 --eval-iters 0"
    pretrain_gpt.main(f"{run} --no-compile --save {tmp_path}/run".split())
    (gpt2 / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(
        UserError, match=r"cannot be compared.*--init-from-hf .*git lfs pull\); mend"
    ):
        settings_of(gpt2, FILES)

    own_files = f"--vocab-file {gpt2}/vocab.json --merge-file {gpt2}/merges.txt"
    assert settings_of(gpt2, own_files).tokenizer.config.vocab_file == gpt2 / "vocab.json"
    resumed = read_settings(f"{run} --load {tmp_path}/run".split(), 1)
    assert resumed.start.iteration == 1


def test_only_a_tokenizer_with_the_models_ids_is_accepted(save, request):
    model = HubModel.open(str(save("llama")[0]))
    model.check_tokenizer(request.getfixturevalue("tiny"))
    with pytest.raises(UserError, match="same ids to other text"):
        model.check_tokenizer(CharacterTokenizer.of(list(" abcdefghijklmnopqrstuvwxyz")))
    with pytest.raises(UserError, match="only 400 tokens"):
        model.check_tokenizer(make("NullTokenizer", vocab_size=400))


@pytest.mark.parametrize(
    "change, words",
    [
        ({"model_type": "mamba"}, "'mamba'; use one of gpt2, llama"),
        ({"n_embd": "wide"}, "n_embd is 'wide'"),
        ({"n_layer": 5}, "lacks the tensor transformer.h.4.ln_1.weight"),
        ({"n_layer": 3}, "has the tensor transformer.h.3.attn.c_attn.bias"),
        ({"n_inner": 64}, r"c_fc.weight is F32 \[32, 128\], .* \[32, 64\]"),
        ({"activation_function": "relu"}, "'relu'"),
        ({"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_a_configuration_that_cannot_be_followed_is_named(change, words, gpt2, capsys):
    config = json.loads((gpt2 / "config.json").read_text())
    (gpt2 / "config.json").write_text(json.dumps(config | change))
    assert re.search(words, refusal(generate, capsys, "--init-from-hf", gpt2))


@pytest.mark.parametrize(
    "change",
    [
        {"rope_parameters": {"type": "longrope"}},
        {"use_sliding_window": True},
        {"partial_rotary_factor": 0.5},
    ],
)
def test_variants_of_llama_that_are_not_built_are_refused(change, reference, tmp_path):
    config = json.loads((reference / "tiny_llama/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"rope_parameters": None} | change))
    with pytest.raises(UserError, match=r"longrope|use_sliding_window|partial_rotary_factor"):
        HubModel.open(str(tmp_path))


def test_a_tensor_that_only_the_last_stage_misses_stops_every_rank(gpt2):
    tensors = load_file(gpt2 / "model.safetensors")
    del tensors["transformer.ln_f.bias"]
    save_file({name: x.clone() for name, x in tensors.items()}, gpt2 / "model.safetensors")
    flags = f"--init-from-hf {gpt2} {ONLY_EVALUATE} --pipeline-model-parallel-size 2"
    train(flags, 2).refused("lacks the tensor transformer.ln_f.bias")


def test_damaged_and_missing_shards_are_named(save, capsys):
    shard = min(save("llama")[0].glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1])
    assert shard.name in refusal(generate, capsys, "--init-from-hf", shard.parent)
    shard.unlink()
    assert shard.name in refusal(generate, capsys, "--init-from-hf", shard.parent)


def test_a_models_own_code_is_never_run(gpt2):
    config = json.loads((gpt2 / "config.json").read_text())
    config["auto_map"] = {"AutoModelForCausalLM": "own.Model", "AutoConfig": "own.Config"}
    (gpt2 / "config.json").write_text(json.dumps(config), "utf-8-sig")
    (gpt2 / "own.py").write_text("raise SystemExit('it ran')")
    assert len(opened(init_from_hf=str(gpt2)).model().blocks) == 4
    torch.save(load_file(gpt2 / "model.safetensors"), gpt2 / "pytorch_model.bin")
    (gpt2 / "model.safetensors").unlink()
    assert len(opened(init_from_hf=str(gpt2)).model().blocks) == 4
