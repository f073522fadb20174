"""No command takes a URL for a path, and each `main` takes Python's numbers and paths."""

import importlib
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


def test_a_run_that_would_save_to_a_url_is_refused_on_every_rank(tmp_path):
    run = train(f"{SMALL_RUN} --mock-data --save {URL}", 2, cwd=tmp_path)
    run.refused(f"--save {URL} is a URL")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "words",
    [
        ["--load", "gs://lab/run"],
        ["--save", Path(URL)],
        [f"--tensorboard-dir={URL}"],
        ["--data-path", "0.7", "web", "0.3", URL],
        ["--data-cache-path", "simplecache::s3://lab/run"],
        ["--init-from-hf", "https://localhost/model"],
        ["--chat-template", "file:///template.jinja"],
        ["--config", URL],
        ["--config", "run.toml"],
        ["--data-args-path", "blend.txt", "--build-indexes-only"],
    ],
    ids=lambda words: words[0],
)
def test_a_url_is_refused_wherever_a_run_takes_a_path(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("run.toml").write_text(f'save = "{URL}"')
    Path("blend.txt").write_text(f"0.7 web 0.3 {URL}")
    with pytest.raises(UserError, match="is a URL"):
        pretrain_gpt.main([*SMALL_RUN.split(), *words])


@pytest.mark.parametrize(
    ("tool", "flag"),
    [
        ("average_checkpoints", "--save"),
        ("convert_checkpoint", "--to-hf"),
        ("evaluate", "--data-path"),
        ("generate", "--load"),
        ("inspect_dataset", "--data-path"),
        ("merge_datasets", "--output-prefix"),
        ("plan", "--recipe"),
        ("plot_run", "--output"),
        ("prepare_text", "--output-dir"),
        ("preprocess", "--input"),
        ("preprocess", "--output-prefix"),
        ("train_tokenizer", "--output"),
    ],
)
def test_each_tool_refuses_a_url(tool, flag, capsys):
    assert importlib.import_module(f"megatron_lite.tools.{tool}").main([flag, URL]) == 1
    assert f"{flag} {URL} is a URL" in capsys.readouterr().err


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
