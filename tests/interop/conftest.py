import pytest

from tests.ranks import GPT2, train


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """The folder of the reference GPT-2 run, saved after steps 2 and 4."""
    folder = tmp_path_factory.mktemp("run")
    train(f"{GPT2} --train-iters 4 --save-interval 2 --eval-iters 0 --save {folder}").succeeded()
    return folder
