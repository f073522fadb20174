import shutil

import pytest

from tests.checkpoint.helpers import SMALL, at
from tests.ranks import train


@pytest.fixture(scope="session")
def trunk(tmp_path_factory):
    """An unbroken run of 8 steps that saved every second one: its folder, and its log."""
    folder = tmp_path_factory.mktemp("trunk")
    run = train(f"{SMALL} {at(folder)} --save-interval 2").succeeded()
    assert list(run.losses) == list(range(1, 9))
    return folder, run


@pytest.fixture
def finished(trunk, tmp_path):
    """A copy of that run's folder."""
    return shutil.copytree(trunk[0], tmp_path / "run")


@pytest.fixture
def halfway(finished):
    """The same, as it was after step 4."""
    for iteration in 6, 8:
        shutil.rmtree(finished / f"iter_{iteration:07d}")
    (finished / "latest_checkpointed_iteration.txt").write_text("4")
    return finished


@pytest.fixture
def after(trunk):
    """The unbroken run's losses after a step."""
    return lambda step: {n: loss for n, loss in trunk[1].losses.items() if n > step}
