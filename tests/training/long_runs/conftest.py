from tests.checkpoint.conftest import after, finished, halfway, trunk  # noqa: F401
from tests.training.test_phases import folder  # noqa: F401
