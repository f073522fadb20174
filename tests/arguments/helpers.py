"""What the tests know of Megatron's command line."""

import os
from pathlib import Path

import pytest

from tests.ranks import REFERENCE


def megatron_flags(kind):
    """The names in one of the lists of Megatron's flags."""
    return (REFERENCE / "megatron_flags" / f"{kind}.txt").read_text().split()


def published_scripts(*folders, having=""):
    """A test's parameters, one for each published launch script that has the flag `having`.

    The scripts are other people's work, so the project keeps no copy. MEGATRON_LITE_SCRIPTS names a
    folder of folders, in which each script is a JSON file with its `flags` and its `world_size`.
    """
    root = os.environ.get("MEGATRON_LITE_SCRIPTS")
    if not root:
        absent = pytest.mark.skip(reason="MEGATRON_LITE_SCRIPTS names no folder of launch scripts")
        return [pytest.param(None, marks=absent)]
    paths = [path for folder in folders for path in sorted(Path(root, folder).glob("*.json"))]
    assert paths, f"{root} has no script in {' or '.join(folders)}"
    return [pytest.param(path, id=path.stem) for path in paths if having in path.read_text()]
