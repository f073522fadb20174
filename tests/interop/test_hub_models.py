"""Real models: 800 MB to download and a few minutes, so only with MEGATRON_LITE_HUB_TESTS=1."""

import io
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from megatron_lite.data.indexed import write_index
from megatron_lite.tools import convert_checkpoint, generate
from tests.inference.helpers import their_answers
from tests.interop.helpers import call, their_loss, their_model, transformers
from tests.ranks import ROOT, train

pytestmark = pytest.mark.skipif(
    not os.environ.get("MEGATRON_LITE_HUB_TESTS"), reason="set MEGATRON_LITE_HUB_TESTS=1"
)
LAYOUTS = {
    "openai-community/gpt2": "--tensor-model-parallel-size 2",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "--pipeline-model-parallel-size 2",
}
LENGTH, PROMPT = 128, "The history of the printing press"


@pytest.mark.parametrize("name", LAYOUTS)
def test_two_ranks_give_transformers_loss_and_generation_its_tokens(name, tmp_path, capsys):
    tokenizer, theirs = transformers.AutoTokenizer.from_pretrained(name), their_model(name)
    text = " ".join((ROOT / "LICENSE").read_text().split()[:400])
    tokens = np.array(tokenizer(text).input_ids[: 2 * LENGTH + 1], "<u2")
    tokens.tofile(tmp_path / "text.bin")
    with (tmp_path / "text.idx").open("wb") as file:
        write_index(file, [len(tokens)], tokens.dtype)
    run = train(
        f"--init-from-hf {name} {LAYOUTS[name]} --train-data-path {tmp_path}/text --lr 0 "
        f"--seq-length {LENGTH} --micro-batch-size 2 --train-iters 1 --eval-iters 0 "
        f"--hidden-dropout 0 --attention-dropout 0 --save {tmp_path}/run --no-save-optim",
        2,
    ).succeeded()
    expected = their_loss(theirs, np.stack([tokens[: LENGTH + 1], tokens[LENGTH:]]).astype(int))
    assert run.losses[1] == pytest.approx(expected, abs=1e-4)

    prompt = torch.tensor([tokenizer(PROMPT).input_ids])
    continued = theirs.generate(prompt, max_new_tokens=32, do_sample=False)[0]
    words = "--prompt", PROMPT, "--max-new-tokens", 32, "--temperature", 0
    printed = call(generate, capsys, "--load", tmp_path / "run", *words)
    assert printed == tokenizer.decode(continued, skip_special_tokens=True) + "\n"

    out = tmp_path / "out"
    call(convert_checkpoint, capsys, "--load", tmp_path / "run", "--to-hf", out)
    exported = their_model(out).state_dict()
    assert all(torch.equal(exported[key], x) for key, x in theirs.state_dict().items())
    again = transformers.AutoTokenizer.from_pretrained(out)
    assert again(text).input_ids == tokenizer(text).input_ids
    assert (again.eos_token_id, again.chat_template) == (
        tokenizer.eos_token_id,
        tokenizer.chat_template,
    )
    print(f"{name}: loss {run.losses[1]} against {expected}; {printed!r}")


def test_greedy_chat_gives_transformers_answers(monkeypatch, capsys):
    name, texts = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        ["What is the capital of France?", "And of Italy?"],
    )
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\n".join(texts).encode())))
    words = "--chat", "--temperature", 0, "--max-new-tokens", 100
    printed = call(generate, capsys, "--init-from-hf", name, *words)
    assert printed == "".join(f"{each}\n" for each in their_answers(name, texts, most=100))
    print(printed)


@pytest.mark.parametrize("script, ranks", [("pretrain_llama", 1), ("continue_from_hub", 2)])
def test_the_examples_go_from_a_corpus_to_an_export(script, ranks, reference, tmp_path):
    small = "--seq-length 32 --micro-batch-size 1 --global-batch-size 2 --train-iters 2 "
    small += "--eval-iters 1 --no-save-optim --no-compile --device cpu"
    path = f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        [ROOT / f"examples/{script}.sh", reference / "a.jsonl", "my run", *small.split()],
        cwd=tmp_path,
        env=os.environ | {"RANKS": str(ranks), "PATH": path},
        capture_output=True,
        text=True,
    )
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    assert "lm loss" in (tmp_path / "my run/train.log").read_text()
    assert their_model(tmp_path / "my run/hf").num_parameters() == 134_515_008
