"""Losses for several validation sets, and over the whole of each."""

import re

import numpy as np
import pytest

from tests.data.helpers import write_dataset
from tests.ranks import GPT2, REFERENCE, train

MODEL = GPT2.replace("--data-path a_text_document --split 90,7,3", "")
SHORT = f"{MODEL} --train-iters 4 --eval-interval 2 --train-data-path a_text_document"
SHORT += " --allow-split-overlap"
BOTH = "--multiple-validation-sets --valid-data-path a_text_document b_text_document"


def losses(run):
    """Each validation set's losses, in the order of the log."""
    found = {}
    pattern = r" validation(\S*) loss at iteration .*? \| lm loss value: (\S+)"
    for suffix, loss in re.findall(pattern, run.succeeded().stdout):
        found.setdefault(suffix, []).append(float(loss))
    return found


def test_each_set_has_the_losses_that_it_would_have_alone_across_a_resume(tmp_path):
    flags = f"{SHORT} {BOTH} --load {tmp_path} --save {tmp_path}"
    first, rest = losses(train(f"{flags} --exit-interval 2")), losses(train(flags))
    for suffix, name in {"-0": "a", "-1": "b"}.items():
        alone = losses(train(f"{SHORT} --valid-data-path {name}_text_document"))[""]
        assert first[suffix] + rest[suffix] == alone and len(set(alone)) == 3


@pytest.fixture(scope="module")
def two_sets(tmp_path_factory):
    """One document each, of 11 and 3 samples, and the loss of a training step on all of those."""
    tokens, sets = np.fromfile(REFERENCE / "a_text_document.bin", "<u2"), {}
    for count in (11, 3):
        document = tokens[1000 * count :][: 32 * count + 5]
        prefix = write_dataset(tmp_path_factory.mktemp("valid") / "set", [document])
        flags = f"--micro-batch-size {count} --global-batch-size {count} --train-data-path {prefix}"
        sets[prefix] = train(f"{SHORT} {flags} --train-iters 1").succeeded().losses[1]
    return sets


@pytest.mark.parametrize(
    ("ranks", "layout"), [(1, "--eval-iters 0"), (4, "--pipeline-model-parallel-size 2")]
)
def test_a_full_validation_is_the_mean_over_every_sample_each_time(two_sets, ranks, layout):
    flags = f"{SHORT} --lr 0 --min-lr 0 --full-validation --valid-data-path {' '.join(two_sets)}"
    large, small = two_sets.values()
    apart = losses(train(f"{flags} {layout} --multiple-validation-sets", ranks))
    assert apart["-0"] == pytest.approx([large] * 3, abs=2e-5)
    assert apart["-1"] == pytest.approx([small] * 3, abs=2e-5)
    if ranks == 1:
        mean = (11 * large + 3 * small) / 14
        assert losses(train(f"{flags} --skip-train"))[""] == pytest.approx([mean], abs=2e-5)
