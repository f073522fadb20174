import functools
import json
import re
import shutil

import pytest
import torch

from megatron_lite.inference.cache import KeyValueCache
from megatron_lite.inference.flags import SourceConfig
from megatron_lite.inference.logits import next_logits
from megatron_lite.inference.trained import Trained
from megatron_lite.interop.huggingface.tokenizer_files import tokenizer_files
from tests.ranks import REFERENCE
from tests.tokenizer.helpers import make

transformers = pytest.importorskip("transformers")

TOKENS = [5, 301, 17, 256, 99, 340, 12, 12, 200, 77, 1, 350]
DATA = (
    f"--data-path {REFERENCE}/a_text_document --split 90,7,3 --seq-length 32 --micro-batch-size 2"
)
FILES = f"--vocab-file {REFERENCE}/vocab.json --merge-file {REFERENCE}/merges.txt"
# Wide weights and one long step, so that no gain is 1, no bias is 0 and attention is sharp.
SHORT_RUN = (
    f"{DATA} --num-layers 2 --hidden-size 32 --num-attention-heads 4 --ffn-hidden-size 48 "
    "--init-method-std 0.2 --lr 0.05 --lr-decay-style constant --train-iters 2 --eval-iters 0"
)
LLAMA = (
    "--swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear "
    "--group-query-attention --num-query-groups 2"
)


def copy_model(name, tmp_path):
    """A copy of a reference model, with the reference tokenizer."""
    folder = shutil.copytree(REFERENCE / name, tmp_path / "model")
    add_tokenizer(folder)
    return folder


def add_tokenizer(folder):
    for file, content in _reference_tokenizer_files().items():
        (folder / file).write_bytes(content)


@functools.cache
def _reference_tokenizer_files():
    tokenizer = make(vocab_file=REFERENCE / "vocab.json", merge_file=REFERENCE / "merges.txt")
    return tokenizer_files(tokenizer).files


def least_config(model_type):
    """GLM-4.5's default sizes give RoPE an odd number of dimensions, unlike its published ones."""
    if model_type == "glm4_moe":
        return {"model_type": model_type, "head_dim": 128}
    return {"model_type": model_type}


def change_config(folder, **values):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def opened(**source):
    return Trained.open(SourceConfig(device="cpu", **source))


def their_model(source, mtp=None):
    """It reads every tensor but those of multi-token prediction, whose names begin with `mtp`."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        source, output_loading_info=True, dtype=torch.float32
    )
    if mtp:
        report["unexpected_keys"] = [x for x in report["unexpected_keys"] if not x.startswith(mtp)]
    assert not any(report.values()), report
    return model.requires_grad_(False)


def logit_gap(ours, theirs, tokens=TOKENS):
    """Ours take four tokens at once, and then one at a time through the cache."""
    cache = KeyValueCache()
    rows = [next_logits(ours, part, cache) for part in (tokens[:4], *([t] for t in tokens[4:]))]
    expected = theirs(torch.tensor([tokens]), use_cache=False).logits[0, 3:]
    return float((torch.stack(rows) - expected).abs().max())


def their_loss(model, rows):
    rows = torch.as_tensor(rows).long()
    logits = model(rows[:, :-1], use_cache=False).logits
    return float(torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten()))


def call(tool, capsys, *words):
    """A tool's standard output."""
    capsys.readouterr()
    status = tool.main(list(map(str, words)))
    output = capsys.readouterr()
    assert status == 0, output.err
    return output.out


def refusal(tool, capsys, *words):
    capsys.readouterr()
    assert tool.main(list(map(str, words))) == 1
    message = capsys.readouterr().err
    assert re.fullmatch(r"error: .*\n", message), message
    return message
