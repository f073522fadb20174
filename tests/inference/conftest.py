from tests.hf.conftest import run  # noqa: F401
