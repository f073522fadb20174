"""`api.load`, held to transformers."""

import copy
import json
import re
import shutil

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from megatron_lite import api
from megatron_lite.interop.huggingface.export import export
from megatron_lite.tools import generate as tool
from tests.inference.helpers import their_answers
from tests.interop.helpers import TOKENS, call, copy_model, opened, refusal, their_model
from tests.model.recipes.helpers import EXAMPLES
from tests.models import TINY
from tests.ranks import REFERENCE, ROOT, train

IDS = torch.tensor([TOKENS, TOKENS[::-1]])
TEXTS = ["The king said to his men", "A", "Once upon a time"]


@pytest.fixture(scope="module")
def model(talker):
    return api.load(talker / "run", device="cpu")


def loss_of(logits):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), IDS[:, 1:].flatten())


@pytest.mark.parametrize("name", ["gpt2", "llama", "mixtral", "qwen3_moe", "deepseek"])
def test_logits_and_gradients_are_those_of_transformers(name, tmp_path):
    folder = copy_model(f"tiny_{name}", tmp_path)
    ours = api.load(folder, device="cpu")
    theirs = their_model(folder).requires_grad_()
    logits = ours(IDS)
    expected = theirs(IDS, use_cache=False).logits
    assert_close(logits, expected, atol=1e-5, rtol=1e-5)
    with torch.inference_mode():
        assert_close(ours(IDS), expected, atol=1e-5, rtol=1e-5)

    loss_of(logits).backward()
    loss_of(expected).backward()
    assert_close(ours.word_embeddings.weight.grad, theirs.get_input_embeddings().weight.grad)
    norms = [torch.nn.utils.clip_grad_norm_(each.parameters(), 1e9) for each in (ours, theirs)]
    assert_close(*norms)


@pytest.mark.parametrize(
    "flags",
    [
        "--hybrid-override-pattern M* --mamba-head-dim 8 --mamba-num-groups 1 --mamba-state-dim 8",
        f"--recipe {EXAMPLES}/value_embeddings.py",
        f"--recipe {EXAMPLES}/grouped_adapter.py",
        f"--recipe {EXAMPLES}/lora.py",
    ],
)
def test_every_weight_of_a_hybrid_or_a_recipe_gets_a_gradient(flags, tmp_path):
    train(f"{TINY} {flags} --save {tmp_path}").succeeded()
    loaded = api.load(tmp_path, recipe=re.findall(r"\S+\.py", flags), device="cpu")
    loaded(IDS % 99).square().mean().backward()
    assert [name for name, weight in loaded.named_parameters() if weight.grad is None] == []
    if "--recipe" in flags:
        with pytest.raises(api.UserError, match="give recipe its file"):
            api.load(tmp_path)


def test_hooks_an_optimizer_and_a_copy_work_as_on_any_module(model):
    tuned = copy.deepcopy(model)
    shapes = []
    with tuned.layers[1].mlp.register_forward_hook(lambda _, __, y: shapes.append(y.shape)):
        before = loss_of(tuned(IDS))
    assert shapes == [(len(TOKENS), 2, 32)]
    before.backward()
    torch.optim.SGD(tuned.parameters(), lr=0.05).step()
    assert loss_of(tuned(IDS)) < before == loss_of(model(IDS))
    assert tuned.double()(IDS).dtype == torch.float64


def test_generation_follows_weights_that_have_changed(model):
    tuned = copy.deepcopy(model)
    before = tuned.generate(TOKENS, 8, temperature=0, ignore_eod=True)
    for weight in tuned.parameters():
        weight.data.neg_()
    after = tuned.generate(TOKENS, 8, temperature=0, ignore_eod=True)
    assert after != before
    assert after == tuned(torch.tensor([TOKENS + after]))[0, -9:-1].argmax(1).tolist()


def test_a_run_its_step_and_its_export_are_one_model(run, tmp_path):
    export(opened(load=run, ckpt_step=2).source.checkpoint, tmp_path)
    expected = api.load(tmp_path)(IDS)
    assert_close(api.load(run, ckpt_step=2)(IDS), expected)
    assert_close(api.load(run / "iter_0000002")(IDS), expected)
    assert not torch.allclose(api.load(str(run))(IDS), expected)


def test_both_formats_of_megatron_give_one_model():
    files = {"vocab_file": REFERENCE / "vocab.json", "merge_file": REFERENCE / "merges.txt"}
    names = ["megatron_llama_dist", "megatron_llama_torch"]
    models = [api.load(REFERENCE / n, tokenizer_type="GPT2BPETokenizer", **files) for n in names]
    assert_close(models[0](IDS), models[1](IDS))


@pytest.mark.parametrize("penalty", [1.0, 1.5])
def test_greedy_continuations_of_uneven_prompts_are_those_of_transformers(model, talker, penalty):
    theirs = their_model(talker / "hf")
    prompts = [model.tokenizer.encode(text) for text in TEXTS]
    options = {"max_new_tokens": 12, "repetition_penalty": penalty}
    expected = []
    for prompt in prompts:
        ids = theirs.generate(torch.tensor([prompt]), do_sample=False, eos_token_id=None, **options)
        expected.append(ids[0, len(prompt) :].tolist())
    assert model.generate(prompts, temperature=0, ignore_eod=True, **options) == expected
    texts = model.generate(TEXTS, temperature=0, ignore_eod=True, **options)
    assert texts == [model.tokenizer.decode(ids) for ids in expected]


def test_a_continuation_ends_before_a_stop_text_or_token(model):
    options = {"max_new_tokens": 30, "seed": 3, "ignore_eod": True}
    text = model.generate("The", **options)
    stop = re.findall("[a-z]{2}", text)[-1]
    assert model.generate("The", stop=stop, **options) == text[: text.index(stop)]
    ids = model.generate([5], **options)
    assert model.generate([5], stop_tokens=[ids[9]], **options) == ids[: ids.index(ids[9])]


def test_without_a_seed_torchs_generator_decides(model):
    torch.manual_seed(0)
    first = model.generate("A", 12)
    assert model.generate("A", 12) != first
    torch.manual_seed(0)
    assert model.generate("A", 12) == first


def test_answers_are_those_of_transformers(model, talker):
    expected = [next(their_answers(talker / "hf", [text])) for text in TEXTS]
    conversations = [[{"role": "user", "content": text}] for text in TEXTS]
    assert model.chat(conversations, 8, temperature=0) == expected
    assert model.chat(conversations[0], 8, temperature=0) == expected[0]
    assert model.chat(TEXTS[0], 8, temperature=0) == expected[0]


def test_the_tool_gives_the_same_texts_for_a_file_of_prompts(model, talker, tmp_path, capsys):
    file = tmp_path / "prompts.txt"
    file.write_bytes("\r\n\r\n".join(TEXTS).encode("utf-8-sig"))
    words = ["--load", talker / "run", "--prompt-file", file, "--max-new-tokens", 8, "--seed", 1]
    for more, method in [([], model.generate), (["--chat"], model.chat)]:
        lines = map(json.loads, call(tool, capsys, *words, *more).splitlines())
        pairs = [(line["prompt"], line["completion"]) for line in lines]
        assert pairs == list(zip(TEXTS, method(TEXTS, 8, seed=1), strict=True))

    file.write_text("A\n" + "~" * 200)
    assert "prompts.txt, line 2 has 200 tokens" in refusal(tool, capsys, *words)
    file.unlink()
    assert "prompts.txt" in refusal(tool, capsys, *words)


BAD_CALLS = {
    "ids is": lambda model: model(torch.tensor([1, 2])),
    "an id outside 0 to": lambda model: model(torch.tensor([[9999]])),
    "context holds 96": lambda model: model(torch.zeros(1, 97, dtype=torch.long)),
    "prompts is": lambda model: model.generate(None),
    r"prompts\[1\] has 200 tokens": lambda model: model.generate(["a", "~" * 200]),
    "^top_p .*above 0": lambda model: model.generate("a", top_p=0),
    "^max_new_tokens": lambda model: model.generate("a", "9"),
    "^stop has an empty text": lambda model: model.generate("a", stop=""),
    r"messages\[0\] is": lambda model: model.chat([{"role": "user"}]),
}


@pytest.mark.parametrize("words", BAD_CALLS)
def test_a_bad_argument_is_named(model, words):
    with pytest.raises(api.UserError, match=words):
        BAD_CALLS[words](model)


def test_chat_takes_no_option_that_it_would_ignore(model):
    with pytest.raises(TypeError, match="system_prompt"):
        model.chat("a", system_prompt="Be brief")


def test_a_hugging_face_folder_with_no_tokenizer_takes_one_from_flags(tmp_path):
    files = {"vocab_file": REFERENCE / "vocab.json", "merge_file": REFERENCE / "merges.txt"}
    bare = api.load(REFERENCE / "tiny_gpt2", device="cpu", **files)
    whole = api.load(copy_model("tiny_gpt2", tmp_path), device="cpu")
    assert bare.generate("the", 8, temperature=0) == whole.generate("the", 8, temperature=0)
    with pytest.raises(
        api.UserError, match="has no tokenizer; give tokenizer_model, or vocab_file"
    ):
        api.load(REFERENCE / "tiny_gpt2")


def test_a_folder_whose_only_vocabulary_is_a_spiece_model_takes_no_tokenizer_from_flags(tmp_path):
    folder = shutil.copytree(REFERENCE / "tiny_gpt2", tmp_path / "model")
    shutil.copy(ROOT / "tests/fixtures/v3/tokenizer/tokenizer.model", folder / "spiece.model")
    with pytest.raises(api.UserError, match="its own tokenizer"):
        api.load(folder, vocab_file=REFERENCE / "vocab.json", merge_file=REFERENCE / "merges.txt")


def test_a_bad_source_is_named(run, talker, tmp_path):
    for path, options, words in [
        (tmp_path, {}, str(tmp_path)),
        (tmp_path / "none", {}, "none"),
        (run, {"ckpt_step": 3}, "one of 2, 4"),
        (run / "iter_0000002", {"ckpt_step": 4}, "remove ckpt_step"),
        (talker / "hf", {"ckpt_step": 2}, "remove ckpt_step"),
        (run, {"dtype": "int8"}, "dtype is"),
        (run, {"device": "abacus"}, "device abacus"),
        (run, {"vocab_file": "vocab.json"}, "its own tokenizer"),
    ]:
        with pytest.raises(api.UserError, match=words):
            api.load(path, **options)


def test_a_run_that_has_not_saved_is_not_taken_for_a_hugging_face_folder(tmp_path):
    (tmp_path / "metrics.jsonl").touch()
    with pytest.raises(api.UserError, match="a run with no checkpoint yet"):
        api.load(tmp_path)


def test_every_module_runs_its_hooks_but_those_that_the_docs_name(tmp_path):
    loaded = api.load(copy_model("tiny_deepseek", tmp_path), device="cpu")
    modules = dict(loaded.named_modules())
    called = set()
    for module in modules.values():
        module.register_forward_hook(lambda module, *_: called.add(module))
    loaded(IDS)
    silent = {name for name, module in modules.items() if module not in called}
    of_experts = {f"blocks.{n}.mlp.experts.{name}" for n in (1, 2, 3) for name in ("up", "down")}
    assert silent == {"blocks", "output_layer", *of_experts}
