from tests.checkpoint.conftest import after, finished, halfway, trunk  # noqa: F401
