"""A short form, for `make test`, of the reference runs on layouts that are slow to run."""

import pytest

ALL_STEPS = range(1, 21)

first_steps_or_all = pytest.mark.parametrize(
    "steps",
    [
        pytest.param(range(1, 5), id="first steps"),
        pytest.param(ALL_STEPS, id="all steps", marks=pytest.mark.slow),
    ],
)


def stopping_after(steps):
    """The flag that ends a reference run after these steps."""
    return "" if steps == ALL_STEPS else f"--exit-interval {steps[-1]}"
