"""Exports go through llama.cpp's own converter, and give our ids and our greedy text there.

`MEGATRON_LITE_LLAMA_CPP` names a folder that has, at any depth, `convert_hf_to_gguf.py` and the
programs `llama-simple`, `llama-completion` and `llama-tokenize`, as a built checkout does.
"""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from megatron_lite.inference.cache import KeyValueCache
from megatron_lite.inference.logits import next_logits
from megatron_lite.tools import convert_checkpoint, generate, preprocess, train_tokenizer
from tests.interop.helpers import LLAMA, call, opened
from tests.ranks import REFERENCE, train
from tests.tokenizer.helpers import from_hub

FOLDER = os.environ.get("MEGATRON_LITE_LLAMA_CPP")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not FOLDER, reason="MEGATRON_LITE_LLAMA_CPP names no folder of llama.cpp"),
]

# Wide weights and a short run, so that the greedy text is varied and depends on every part.
RUN = (
    "--num-layers 2 --hidden-size 64 --num-attention-heads 4 --ffn-hidden-size 256 --seq-length 64 "
    "--micro-batch-size 2 --init-method-std 0.3 --lr 0.003 --train-iters 4 --eval-iters 0 "
    "--split 1,0,0 --hidden-dropout 0 --attention-dropout 0 --untie-embeddings-and-output-weights"
)
EXPERTS = f"{LLAMA} --num-experts 4 --moe-ffn-hidden-size 32"
GEMMA = (
    f"{LLAMA.replace('swiglu', 'geglu')} --norm-placement both --qk-layernorm --scale-embeddings "
    "--window-size 7,0 --window-attn-skip-freq 6 --window-rotary-base 50 --num-layers 6"
)
DEEPSEEK = (
    "--swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear "
    "--multi-latent-attention --qk-layernorm --norm-epsilon 1e-6 --q-lora-rank 32 "
    "--kv-lora-rank 32 --qk-head-dim 16 --qk-pos-emb-head-dim 16 --v-head-dim 16 --num-experts 4 "
    "--moe-ffn-hidden-size 32 --moe-shared-expert-intermediate-size 32 --moe-layer-freq [0,1] "
    "--moe-router-score-function sigmoid --moe-router-enable-expert-bias "
    "--rotary-scaling-factor 1"
)
# The converter reads a tokenizer.model for these classes, and so takes a tokenizer trained here.
WITH_OUR_TOKENIZER = {
    "llama": LLAMA,
    "llama with muP": f"{LLAMA} --use-mup --mup-base-hidden-size 32 --mup-embedding-mult 2",
    "mixtral": EXPERTS,
    "gemma3": GEMMA,
    "qwen2": f"{LLAMA} --add-qkv-bias",
    "qwen3": f"{LLAMA} --qk-layernorm",
}
WITH_GPT2S_TOKENIZER = {
    "gpt2": "",
    "olmo2": f"{LLAMA} --norm-placement after --qk-norm-across-heads",
    "qwen2_moe": f"{EXPERTS} --add-qkv-bias --moe-router-pre-softmax --moe-shared-expert-gate "
    "--moe-shared-expert-intermediate-size 32",
    "qwen3_moe": f"{EXPERTS} --qk-layernorm",
    "deepseek_v3": DEEPSEEK,
}
NO_SPACE_FIRST = "--override-kv tokenizer.ggml.add_space_prefix=bool:false"
SESSION_HEADER_BYTES = 12  # a magic number, a version and the number of ids that follow
PROMPT = "the king and the people"
HARD = "It's  naïve café\r\n\t日本語 🙂 1234567 (x_y)   the king.<|user|>the <0x41>\n\n end "


def found(name):
    return str(next(Path(FOLDER).rglob(name)))


def run_program(name, *words):
    command = [found(name), *map(str, words)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(errors="replace")


def converted(tokenizer_flags, model_flags, capsys, monkeypatch):
    """Train a model in the working folder, and have the converter make `model.gguf` of it."""
    words = f"--input {REFERENCE}/a.jsonl --output-prefix a --workers 1 {tokenizer_flags}"
    call(preprocess, capsys, *words.split())
    here = Path.cwd()
    train(f"{RUN} {model_flags} --data-path {here}/a_text_document --save {here}/run").succeeded()
    words = "--load run --to-hf export --allow-tokenizer-mismatch"
    call(convert_checkpoint, capsys, *words.split())

    converter = found("convert_hf_to_gguf.py")
    monkeypatch.syspath_prepend(Path(converter).parent)
    arguments = "export --outfile model.gguf --outtype f32"
    monkeypatch.setattr(sys, "argv", [converter, *arguments.split()])
    runpy.run_path(converter, run_name="__main__")


def assert_same_greedy_ids(options=""):
    """llama.cpp's ids come from its saved session, since a random model's bytes are no UTF-8."""
    trained = opened(load=Path("run"))
    model = trained.model()
    ours = trained.tokenizer.encode(PROMPT)
    for _ in range(32):
        ours.append(int(next_logits(model, ours, KeyValueCache()).argmax()))
    assert len(set(ours)) > 16

    options += " -m model.gguf -n 34 --temp 0 -no-cnv -t 1 -fa off -ctk f32 -ctv f32 --no-warmup"
    options += " --prompt-cache session --prompt-cache-all"
    run_program("llama-completion", *options.split(), "-p", PROMPT)
    theirs = np.fromfile("session", "<i4", len(ours), offset=SESSION_HEADER_BYTES)
    assert theirs.tolist() == ours


def train_a_tokenizer(capsys):
    """Returns the flags that name it."""
    Path("hard.jsonl").write_text(json.dumps({"text": HARD.replace("語", "") * 20}))
    words = f"--input {REFERENCE}/a.jsonl hard.jsonl --output tokenizer --vocab-size 600"
    call(train_tokenizer, capsys, *words.split())
    return "--tokenizer-type HuggingFaceTokenizer --tokenizer-model tokenizer"


def test_a_llama_gives_our_ids_for_hard_text_and_our_greedy_text(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    converted(train_a_tokenizer(capsys), f"{LLAMA} --lr 0.02 --train-iters 12", capsys, monkeypatch)

    text = HARD + (REFERENCE / "b.jsonl").read_text()[:5000]
    Path("text.txt").write_bytes(text.encode())
    words = "-m model.gguf -f text.txt --ids --no-escape --log-disable"
    ids = json.loads(run_program("llama-tokenize", *words.split()))
    assert ids == opened(load=Path("run")).tokenizer.encode(text, special=True)

    words = "--load run --temperature 0 --max-new-tokens 32"
    ours = call(generate, capsys, *words.split(), "--prompt", PROMPT)
    assert len(set(ours.removeprefix(PROMPT))) > 8
    assert run_program("llama-simple", "-m", "model.gguf", "-n", 32, PROMPT) == ours


@pytest.mark.parametrize("name", WITH_OUR_TOKENIZER)
def test_a_model_with_a_tokenizer_that_was_trained_here(name, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    converted(train_a_tokenizer(capsys), WITH_OUR_TOKENIZER[name], capsys, monkeypatch)
    # The converter does not read add_prefix_space for Qwen.
    assert_same_greedy_ids(NO_SPACE_FIRST if name.startswith("qwen") else "")


@pytest.mark.parametrize("name", WITH_GPT2S_TOKENIZER)
def test_a_model_with_a_tokenizer_that_llama_cpp_knows(name, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    vocab, merges = (from_hub("openai-community/gpt2", x) for x in ("vocab.json", "merges.txt"))
    tokenizer_flags = f"--vocab-file {vocab} --merge-file {merges}"
    converted(tokenizer_flags, WITH_GPT2S_TOKENIZER[name], capsys, monkeypatch)
    assert_same_greedy_ids()
