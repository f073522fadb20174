from tests.interop.conftest import run  # noqa: F401
