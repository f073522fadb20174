import time
from pathlib import Path

from tests.ranks import ROOT


def wait_until(condition, seconds=400):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.2)
    return result


class Holds:
    """The test's side of hooks/sitecustomize.py."""

    def __init__(self, folder):
        self.folder = folder
        self.variables = {"HOLDS": folder, "PYTHONPATH": f"{Path(__file__).parent}/hooks:{ROOT}"}

    def at(self, pattern):
        (self.folder / f"hold.{pattern}").touch()

    def wait(self):
        """The id of the process that is held."""
        return int(wait_until(lambda: list(self.folder.glob("held.*")))[0].suffix[1:])

    def release(self, pid):
        (self.folder / f"held.{pid}").unlink()
