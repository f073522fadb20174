"""What the flags of a run's length and schedule count: epochs, samples, conversations and steps."""

import re
import shlex
import subprocess
import sys

import pytest

from tests.conversations import FILES, dataset_of, made_up
from tests.data.helpers import counting, write_dataset
from tests.model.recipes.helpers import written
from tests.ranks import ROOT, train
from tests.runtime.commands import begin, finish

MODEL = """--num-layers 1 --hidden-size 16 --num-attention-heads 2 --micro-batch-size 2 --lr 0.01
    --hidden-dropout 0 --attention-dropout 0 --log-interval 1 --eval-iters 0"""
IDS = "--seq-length 8 --tokenizer-type NullTokenizer --vocab-size 999"
TEXT = f"{MODEL} {IDS} --split 1 --global-batch-size 4"
MOCK = f"{MODEL} {IDS} --mock-data"
SAVING = "--save run --load run"
GROWING = "--step-batch-size-schedule 0:2 96:8"  # six steps of 2 samples, and then steps of 8


@pytest.fixture
def folder(tmp_path):
    """With the datasets `a` and `b`, of 20 and 12 samples an epoch."""
    write_dataset(tmp_path / "a", counting([7] * 23))
    write_dataset(tmp_path / "b", counting([97], first=500))
    return tmp_path


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    """The flags of a run on 16 conversations."""
    data = dataset_of(made_up(16), tmp_path_factory.mktemp("chat") / "chat")
    return f"{MODEL} {FILES} --sft --seq-length 64 --train-data-path {data}"


def consumed(run):
    return int(re.findall(r"consumed samples: +(\d+)", run.succeeded().stdout)[-1])


def test_epochs_give_the_run_of_their_samples_across_a_resume_on_two_ranks(folder):
    flags = f"{TEXT} --data-path a"
    expected = train(f"{flags} --train-samples 30", cwd=folder).succeeded()
    flags += f" --train-epochs 1.5 {SAVING}"
    first = train(f"{flags} --exit-interval 3", cwd=folder).succeeded()
    rest = train(flags, 2, cwd=folder).succeeded()
    assert len(expected.losses) == 7
    assert first.losses | rest.losses == pytest.approx(expected.losses, abs=2e-5)


@pytest.mark.parametrize(("blend", "samples"), [("a b", 64), ("0.25 a 0.75 b", 32)])
def test_a_blend_ends_when_one_of_its_datasets_has_had_its_epochs(folder, blend, samples):
    run = train(f"{TEXT} --data-path {blend} --train-epochs 2", cwd=folder)
    assert consumed(run) == samples


def test_an_epoch_of_a_recipes_dataset_is_its_length(tmp_path):
    recipe = written(tmp_path, "recipe = Recipe(dataset=lambda *_: [[1] * 9] * 5)")
    run = train(f"{MODEL} {IDS} {recipe} --train-epochs 3", cwd=tmp_path)
    assert consumed(run) == 14 and "train: 14 samples" in run.stdout


def test_a_dry_run_counts_the_epochs_if_the_data_is_there(folder):
    flags = f"{TEXT} --train-epochs 2 --dry-run --data-path"
    assert "10 steps, 320 tokens" in train(f"{flags} a", cwd=folder).succeeded().stdout
    assert "2 epochs of data that was not" in train(f"{flags} c", cwd=folder).succeeded().stdout


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--train-epochs 0.1", "--train-epochs 0.1 comes to 2 samples, too few for one step of 4"),
        ("--train-samples 3", "too few for one step of 4"),
        ("--train-epochs 1e300", "lower it"),
        ("--train-epochs 1 --train-iters 5", "exclude each other"),
        ("--train-epochs 1 --phase-transition-iterations 2", "one blend"),
    ],
)
def test_a_length_that_cannot_be_met_is_refused(folder, flags, words):
    train(f"{TEXT} --data-path a {flags}", cwd=folder).refused(words)


def test_the_summary_counts_only_the_samples_that_are_trained_on(folder):
    run = train(f"{TEXT} --data-path a --train-samples 1112 --global-batch-size 96", cwd=folder)
    assert consumed(run) == 1056
    assert "train: 1,056 samples" in run.stdout and "1,112" not in run.stdout


def test_train_samples_counts_conversations_and_a_resumed_run_keeps_that(chat, tmp_path):
    flags = f"{chat} {SAVING} --global-batch-size 4 --lr-decay-style constant"
    run = train(f"{flags} --train-samples 16", cwd=tmp_path).succeeded()
    assert len(run.losses) == 4 and re.search(r"16 conversations .* 1\.00 epochs", run.stdout)
    assert consumed(train(f"{flags} --train-epochs 2", cwd=tmp_path)) == 32


def test_epochs_of_conversations_are_packed(chat, tmp_path):
    run = train(f"{chat} {SAVING} --train-epochs 2", cwd=tmp_path).succeeded()
    packs = int(re.search(r"16 conversations in (\d+) samples, .* 2\.00 epochs", run.stdout)[1])
    assert packs < 16 and consumed(run) == 2 * packs
    train(f"{chat} {SAVING} --train-samples 64", cwd=tmp_path).refused("packs several")


@pytest.mark.parametrize(
    "flags",
    [
        f"{GROWING} --train-iters 10 --lr-warmup-iters 4",
        f"{GROWING} --train-iters 10 --lr-warmup-fraction 0.4",
        f"{GROWING} --train-samples 44 --lr-warmup-iters 4",
        "--global-batch-size 8 --rampup-batch-size 2 2 24 --train-iters 10 --lr-warmup-iters 4",
    ],
)
def test_flags_in_steps_count_steps_while_the_batch_grows(flags):
    run = train(f"{MOCK} {flags} --lr-decay-style WSD --lr-wsd-decay-iters 5").succeeded()
    rates = run.figures("learning rate")
    assert [rates[step] for step in range(1, 6)] == [0.0025, 0.005, 0.0075, 0.01, 0.01]
    assert 0 < rates[9] < rates[6] < 0.01
    assert rates[10] == 0


def test_runs_that_release_0_2_counted_otherwise_go_on_with_their_own_curves(chat, tmp_path):
    archive = ["git", "archive", "ef12454", "megatron_lite", "pretrain_gpt.py"]
    if (done := subprocess.run(archive, cwd=ROOT, capture_output=True)).returncode:
        pytest.skip("this copy lacks the project's history")
    subprocess.run(["tar", "-x", "-C", tmp_path], input=done.stdout, check=True)
    runs = {
        "growing": f"{MOCK} {GROWING} --train-iters 6 --lr-warmup-iters 2",
        "overridden": f"{MOCK} {GROWING} --train-iters 6 --lr-warmup-iters 4 --lr 0.1"
        " --override-opt_param-scheduler",
        "packed": f"{chat} --train-samples 24 --global-batch-size 4 --mtp-num-layers 1"
        " --position-embedding-type rope --mtp-loss-scaling-factor 1",
    }
    starts = [
        f"{flags} --no-compile --device cpu --save {tmp_path / name} --save-interval 2"
        for name, flags in runs.items()
    ]
    script = "import pretrain_gpt, sys\nfor flags in sys.argv[1:]: pretrain_gpt.main(flags.split())"
    old = finish(begin(shlex.join([sys.executable, "-c", script, *starts]), PYTHONPATH=tmp_path))
    curves = re.findall(r"lm loss: (\S+)", old.succeeded().stdout)
    for number, (name, flags) in enumerate(runs.items()):
        later = f"{flags} --save {tmp_path}/later_{name} --load"
        first = train(f"{later} {tmp_path / name} --ckpt-step 2 --exit-interval 3").succeeded()
        rest = train(f"{later} {tmp_path}/later_{name}").succeeded()
        expected = [float(loss) for loss in curves[6 * number + 2 : 6 * number + 6]]
        assert list((first.losses | rest.losses).values()) == pytest.approx(expected, abs=2e-5)
