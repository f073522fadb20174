import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests import stores
from tests.cuda import driver

# Test workers and their ranks already fill the cores, and idle OpenMP threads spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")

collect_ignore = [] if driver.is_loaded() else ["cuda"]  # `make test-cuda` runs those

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def reference():
    """The folder of results recorded from Megatron-Core. Tests write nothing into it."""
    return Path(__file__).parent / "reference"


@pytest.fixture(scope="session")
def s3_server():
    """An S3 server on loopback: SeaweedFS if its `weed` is on the PATH, and else moto."""
    with stores.serving() as server:
        yield server


@pytest.fixture
def bucket(s3_server, monkeypatch, tmp_path):
    """A new bucket, behind a proxy that can misbehave. The environment leads clients to it."""
    with stores.Bucket(s3_server) as bucket:
        for name, value in bucket.environment(tmp_path / "machine").items():
            monkeypatch.setenv(name, value)
        yield bucket
    assert not list(Path().glob("s3:*")), "a URL was taken for a local path"
