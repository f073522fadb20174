"""A muP model exports with its multipliers and its softmax scale folded into the weights."""

import pytest

from megatron_lite.tools import convert_checkpoint
from tests.interop.helpers import FILES, LLAMA, SHORT_RUN, call, logit_gap, opened, their_model
from tests.ranks import train

MUP = "--use-mup --mup-base-hidden-size 8 --mup-embedding-mult 3 --mup-base-head-dim 3"
UNTIED = "--untie-embeddings-and-output-weights"
GEMMA = (
    f"{LLAMA.replace('swiglu', 'geglu')} --norm-placement both --qk-layernorm --scale-embeddings "
    "--final-logit-softcapping 4"
)


@pytest.mark.parametrize(
    ("flags", "stays_tied"),
    [
        ("--apply-layernorm-1p", True),
        (f"{LLAMA.replace('--disable-bias-linear', '')} --rotary-interleaved {UNTIED}", False),
        (f"{LLAMA} --qk-layernorm --apply-layernorm-1p --rotary-interleaved", True),
        (f"{LLAMA} --norm-placement after --qk-norm-across-heads", True),
        (f"{LLAMA} --num-experts 4", True),
        (GEMMA, False),
    ],
    ids=["gpt2", "llama", "qwen3", "olmo2", "mixtral", "gemma3"],
)
def test_transformers_gives_our_logits(flags, stays_tied, tmp_path, capsys):
    train(f"{SHORT_RUN} {FILES} {MUP} {flags} --save {tmp_path}/run").succeeded()
    call(convert_checkpoint, capsys, "--load", tmp_path / "run", "--to-hf", tmp_path / "out")
    ours = opened(load=tmp_path / "run").model()
    theirs = their_model(tmp_path / "out")
    assert (ours.spec.embedding_multiplier, ours.spec.output_multiplier) == (3, 0.25)
    assert theirs.config.tie_word_embeddings == stays_tied
    gap = logit_gap(ours, theirs)
    print(f"logits differ by {gap:.1e}")
    assert gap < 1e-5
