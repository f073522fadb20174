"""No command takes a URL for a local path, and each `main` takes Python's numbers and paths."""

from pathlib import Path

import numpy as np
import pytest

import pretrain_gpt
from megatron_lite.messages import UserError
from megatron_lite.tools import generate, inspect_dataset
from tests.ranks import FROM_SEED, REFERENCE, Job, train

URL = "s3://lab/run"
SMALL_RUN = "--num-layers 1 --hidden-size 8 --num-attention-heads 2 --seq-length 8 --lr 0.1"
SMALL_RUN += " --micro-batch-size 1 --train-iters 2 --tokenizer-type NullTokenizer --vocab-size 9"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--save", Path(URL)], "--save: a URL that begins with s3:/ lacks a slash"),
        (["--data-path", "0.7", "web", "0.3", "s3:/lab/code"], "--data-path: .* lacks a slash"),
        (["--data-cache-path", f"simplecache::{URL}"], "--data-cache-path: .* chain of URLs"),
        (["--lod=s3://key:secret@lab/run"], "--lod"),
        (["--seed", f"s3://key:secret{'x' * 60}@lab/run"], "is not a whole number"),
    ],
)
def test_a_url_that_cannot_be_meant_is_refused_without_its_credentials(words, message):
    with pytest.raises(UserError, match=message) as refusal:
        pretrain_gpt.main([*SMALL_RUN.split(), *words])
    assert "secret" not in str(refusal.value)


def test_a_prompt_may_be_a_url(tmp_path, capsys):
    for path in [
        *REFERENCE.glob("tiny_gpt2/*"),
        REFERENCE / "vocab.json",
        REFERENCE / "merges.txt",
    ]:
        (tmp_path / path.name).symlink_to(path)
    words = ["--init-from-hf", tmp_path, "--prompt", URL, "--max-new-tokens", 1]
    assert generate.main(words) == 0
    assert URL in capsys.readouterr().out


def test_numbers_in_the_list_of_main_give_the_run_that_their_text_gives():
    words = [*FROM_SEED.split(), "--device", "cpu", "--no-compile", "--no-save"]
    words += ["--train-iters", np.int64(2), "--lr", 1e-2, "--eval-iters", 0]
    losses = Job(1, pretrain_gpt.main, words).wait().succeeded().losses
    assert list(losses) == [1, 2]
    assert losses == train(f"{FROM_SEED} --train-iters 2 --lr 0.01 --eval-iters 0").losses


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--seq-length", None], "argument 2 is None"),
        (["--quick", True], "argument 2 is True"),
        (["--data-path", ["a", "b"]], "argument 2 is ['a', 'b']"),
        ("--data-path a", "give a list"),
        (7, "give a list"),
    ],
)
def test_an_argument_that_no_shell_could_pass_is_named(argv, message, capsys):
    assert inspect_dataset.main(argv) == 1
    assert message in capsys.readouterr().err
