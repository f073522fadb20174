"""muP's coordinate check, as examples/mup_check.py makes it."""

import re
import runpy
import sys

import pytest

from tests.ranks import ROOT, Job

SMALL = "--widths 32 256 --head-size 16 --seq-length 32 --micro-batch-size 4 --device cpu"


def check(flags):
    sys.argv = ["mup_check.py", *f"{SMALL} {flags}".split()]
    return runpy.run_path(str(ROOT / "examples/mup_check.py"))["main"]()


def powers_of_last_layer(run):
    """How fast its output grows with the width, without muP and then with it."""
    return [float(x) for x in re.findall(r"activation rms/layer 1 .* (\S+)\n", run.stdout)]


@pytest.mark.parametrize(
    ("flags", "is_mup"),
    [
        ("", True),
        pytest.param(
            "--optimizer muon --muon-scale-mode unit_rms_norm", True, marks=pytest.mark.slow
        ),
        pytest.param("--optimizer muon --muon-scale-mode spectral", False, marks=pytest.mark.slow),
    ],
)
def test_activations_do_not_grow_with_the_width_where_mup_holds(flags, is_mup):
    run = Job(1, check, flags).wait().succeeded()
    without_mup, with_mup = powers_of_last_layer(run)
    assert run.results == [0 if is_mup else 1]
    assert (with_mup < 0.1) == is_mup
    if not flags:
        assert without_mup > 1
