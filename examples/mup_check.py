"""muP's coordinate check: the activations of a wide model must be no larger than a narrow one's.

    python examples/mup_check.py [--widths 64 128 256 512] [FLAGS OF pretrain_gpt.py]

It trains each width for a few steps, with and without muP, and prints each layer's figures. It
fails if an activation grows with the width under muP. See docs/mup.md.
"""

import argparse
import contextlib
import io
import json
import math
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import pretrain_gpt
from megatron_lite.api import UserError

ACTIVATIONS = "activation rms/"
LOGITS = "max attention logit/"  # only shown, since a maximum over more heads rises by chance
# Activations may rise no faster than this power of the width. Without muP, it is about 1 or more.
LARGEST_POWER = 0.25
# The user's flags override these. The high rate lets a few updates outweigh the initial weights.
DEFAULTS = """--num-layers 2 --seq-length 64 --micro-batch-size 8 --train-iters 5 --lr 0.01
    --lr-decay-style constant --hidden-dropout 0 --attention-dropout 0 --eval-iters 0"""
MOCK_DATA = "--mock-data --tokenizer-type NullTokenizer --vocab-size 255"
DATA_FLAGS = ("--data-", "--train-data-", "--mock-data", "--config")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--widths", type=int, nargs="+", default=[64, 128, 256, 512])
    parser.add_argument("--head-size", type=int, default=32, help="the same at every width")
    given, flags = parser.parse_known_args()
    widths = sorted(set(given.widths))
    if len(widths) < 2 or given.head_size < 1 or any(x % given.head_size for x in widths):
        parser.error("give two or more --widths that are multiples of --head-size")
    if not any(word.startswith(DATA_FLAGS) for word in flags):
        flags = MOCK_DATA.split() + flags
    flags = DEFAULTS.split() + flags
    mup = ["--use-mup", "--mup-base-hidden-size", widths[0], "--mup-base-head-dim", given.head_size]

    without_mup = [last_step(flags, width, given.head_size) for width in widths]
    report("without muP", widths, without_mup)
    with_mup = [last_step(mup + flags, width, given.head_size) for width in widths]
    growing = report("with muP", widths, with_mup)
    if growing:
        print(f"the check fails: under muP, these grow with the width: {', '.join(growing)}")
        return 1
    print("the check passes: under muP, no activation grows with the width")
    return 0


def last_step(flags: list[str], width: int, head_size: int) -> dict[str, float]:
    """Train a model of this width, and return each layer's figures at its last step."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        shape = ["--hidden-size", width, "--num-attention-heads", width // head_size]
        logging = ["--log-layers", "--log-interval", 1, "--save", folder, "--no-save-optim"]
        pretrain_gpt.main([*flags, *shape, *logging, "--no-compile"])
        lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    *_, last = (line for line in lines if line["kind"] == "step")
    return {name: value for name, value in last.items() if name.startswith((ACTIVATIONS, LOGITS))}


def report(title: str, widths: list[int], steps: list[dict[str, float]]) -> list[str]:
    """Print each figure at each width, and return the names of the activations that grow."""
    print(f"{title:30}", *(f"{width:>8}" for width in widths), "   power")
    growing = []
    for name in sorted(steps[0]):
        values = [step[name] for step in steps]
        power = math.log(abs(values[-1] / values[0])) / math.log(widths[-1] / widths[0])
        print(f"{name:30}", *(f"{value:8.3g}" for value in values), f"{power:8.2f}")
        if name.startswith(ACTIVATIONS) and power > LARGEST_POWER:
            growing.append(name)
    print()
    return growing


if __name__ == "__main__":
    try:
        sys.exit(main())
    except UserError as error:
        sys.exit(f"error: {error}")
