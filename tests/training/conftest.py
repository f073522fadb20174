"""Fixtures for the tests of training."""

import pytest

from tests.data.helpers import counting, write_dataset


@pytest.fixture
def folder(tmp_path):
    """Datasets of 30, 20 and 10 samples an epoch, whose tokens start at 0, 1000 and 2000."""
    for n, name in enumerate("abc"):
        write_dataset(tmp_path / name, counting([7, 13] * (12 - 4 * n) + [1], 1000 * n))
    return tmp_path
