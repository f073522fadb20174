"""Runs megatron-lite-convert-checkpoint from a checkout, installed or not."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from megatron_lite.tools.convert_checkpoint import main

if __name__ == "__main__":
    sys.exit(main())
