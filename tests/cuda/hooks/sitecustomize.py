"""Under the simulated driver, each Python process completes the simulation as it imports torch."""

import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path


def complete_the_simulation():
    sys.path.append(str(Path(__file__).resolve().parents[3]))
    from tests.cuda.simulation import cudnn

    cudnn.stand_in()
    if os.environ.get("SIMULATE_VALUES"):
        from tests.cuda.simulation import values

        values.compute_from_now_on()


class AfterTorch:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = PathFinder.find_spec(name, path) if name == "torch" else None
        if spec is None:
            return None
        import_torch = spec.loader.exec_module

        def import_both(module):
            import_torch(module)
            complete_the_simulation()

        spec.loader.exec_module = import_both
        return spec


sys.meta_path.insert(0, AfterTorch)
