import os
from pathlib import Path

import pytest
from hypothesis import settings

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
