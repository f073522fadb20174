"""What a later phase may not change, and what is refused before the first one."""

import re

import pytest

from tests.conversations import FILES, dataset_of, made_up
from tests.data.helpers import write_dataset
from tests.ranks import REFERENCE, train

MODEL = """--num-layers 1 --hidden-size 16 --num-attention-heads 2 --micro-batch-size 2 --lr 0
    --train-iters 4 --log-interval 1 --save run --load run"""
SETS = f"""{MODEL} --seq-length 8 --tokenizer-type NullTokenizer --vocab-size 999 --split 1,1
    --multiple-validation-sets --eval-interval 2 --eval-iters 1 --init-method-std 0.3"""
PHASE = "--phase-transition-iterations 2"
NAMES = "--validation-set-names web code"


@pytest.fixture
def folder(tmp_path):
    """Each dataset repeats one token, so at a rate of 0 its loss is always the same."""
    for token, name in enumerate(["web", "code", "math"]):
        write_dataset(tmp_path / name, [[token] * 65] * 2)
    return tmp_path


def losses(*runs):
    """The losses that the log gives under each name."""
    found = {}
    for run in runs:
        pattern = r" validation-(\S+) loss at iteration .*? \| lm loss value: (\S+)"
        for name, loss in re.findall(pattern, run.succeeded().stdout):
            found.setdefault(name, []).append(loss)
    return found


def assert_each_name_has_one_loss(found, counts):
    assert {name: len(each) for name, each in found.items()} == counts
    assert all(len(set(each)) == 1 for each in found.values()), found
    assert len({each[0] for each in found.values()}) == len(found)


def test_names_follow_their_sources_through_planned_phases(folder):
    (folder / "plan.toml").write_text('phase-data-path = ["math ./code.bin"]')
    flags = f"{SETS} {PHASE} {NAMES} math --data-path web code --config plan.toml"
    found = losses(train(flags, cwd=folder))
    assert_each_name_has_one_loss(found, {"web": 1, "code": 3, "math": 2})


@pytest.mark.parametrize("validation", ["", "--full-validation"])
def test_names_follow_their_sources_through_a_new_start(folder, validation):
    flags = f"{SETS} {PHASE} {validation} {NAMES}"
    first = train(f"{flags} --data-path web code", cwd=folder)
    train(f"{flags} --data-path math code", cwd=folder).refused("math", "too few")
    rest = train(f"{flags} math --data-path math code web", cwd=folder)
    assert_each_name_has_one_loss(losses(first, rest), {"web": 3, "code": 3, "math": 2})


def test_new_names_are_taken_in_the_order_of_the_new_blend(folder):
    first = train(f"{SETS} {PHASE} {NAMES} --data-path web code", cwd=folder)
    rest = train(f"{SETS} {PHASE} --validation-set-names code web --data-path code web", cwd=folder)
    assert_each_name_has_one_loss(losses(first, rest), {"web": 3, "code": 3})


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (f"{PHASE} {NAMES} --phase-data-path math", ["too few", "math of blend 1"]),
        ("--validation-set-names web web", ["a name twice"]),
        ("--phase-transition-iterations 6,3 --phase-data-path math web", ["6,3 does not rise"]),
        ("--phase-transition-iterations 2,2", ["2,2 does not rise"]),
    ],
)
def test_a_fault_of_a_later_phase_is_refused_at_the_start(folder, flags, words):
    run = train(f"{SETS} --data-path web code {flags}", cwd=folder).refused(*words)
    assert not run.losses


def test_sft_needs_conversations_in_every_phase_after_their_first(tmp_path):
    chat = dataset_of(made_up(8), tmp_path / "chat")
    text = REFERENCE / "a_text_document"
    flags = f"{MODEL} {FILES} --sft --seq-length 64 --eval-iters 0 --split 1 {PHASE}"
    run = train(f"{flags} --data-path {chat} --phase-data-path {text}", cwd=tmp_path)
    assert not run.refused("blend 1 of --phase-data-path", "plain text").losses
    run = train(f"{flags} --data-path {text} --phase-data-path {chat}", cwd=tmp_path)
    assert len(run.succeeded().losses) == 4
