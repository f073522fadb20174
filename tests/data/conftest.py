import logging

import pytest

from megatron_lite.messages import log
from tests.data.helpers import counting, write_dataset


@pytest.fixture(autouse=True)
def private_home_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))


@pytest.fixture
def notices(monkeypatch):
    """The text of each warning."""
    texts = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: texts.append(record.getMessage())
    monkeypatch.setattr(log, "handlers", [handler])
    return texts


@pytest.fixture
def a(tmp_path):
    """100 documents that hold the tokens 0 to 999."""
    return write_dataset(tmp_path / "data" / "a", counting([7, 13] * 50))


@pytest.fixture
def b(tmp_path):
    """40 documents that hold the tokens 10,000 to 10,399."""
    return write_dataset(tmp_path / "data" / "b", counting([3, 17] * 20, 10_000))
