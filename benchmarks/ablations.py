"""What each part of the fast recipe is worth, over three seeds, as a table for the docs.

python -m benchmarks.ablations [--text FILE] [ROW ...]

Runs go side by side, on one thread each.
"""

import argparse
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean

from benchmarks.time_to_loss import FAST, ours, prepare

SEEDS = (1, 2, 3)
CHANGES = {  # in TOML, with a semicolon for a new line
    "The recipe": "",
    "AdamW for Muon": 'optimizer = "adam"; lr = 0.012; lr-scale = "*=1"; lr-warmup-iters = 20',
    "Learned positions": 'position-embedding-type = "learned_absolute"',
    "No window": 'window-size = "-1"',
    "No norm of queries and keys": "qk-layernorm = false",
    "No norm after the embedding": "embedding-norm = false",
    "GELU for SwiGLU": "swiglu = false; ffn-hidden-size = 384",
    "Squared ReLU for SwiGLU": "swiglu = false; squared-relu = true; ffn-hidden-size = 384",
    "The full rate for the norms": 'lr-scale = "*=1"',
    "No Nesterov momentum": "muon-use-nesterov = false",
    "With projections at zero": "zero-init-projections = true",
    "With an untied output layer": "untie-embeddings-and-output-weights = true",
    "With a soft cap and a z-loss": "final-logit-softcapping = 15; z-loss-coeff = 1e-4",
    "With norms on both sides": 'norm-placement = "both"',
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help="those with these words")
    parser.add_argument("--text", type=Path, help="by default, this Python's own source")
    args = parser.parse_args()
    labels = [x for x in CHANGES if not args.rows or any(words in x for words in args.rows)]
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(os.cpu_count()) as pool:
        prepare(args.text, folder := Path(name))
        runs = {}
        for n, label in enumerate(labels):
            (change := folder / f"{n}.toml").write_text(CHANGES[label].replace("; ", "\n"))
            flags = "--config", FAST, "--config", change
            runs[label] = [pool.submit(ours, folder, seed, *flags) for seed in SEEDS]
        print("| Change | Validation loss | Lowest and highest | Seconds |\n|---|---|---|---|")
        for label, futures in runs.items():
            seconds, losses = zip(*(future.result()[-1] for future in futures), strict=True)
            spread = f"{min(losses):.3f}, {max(losses):.3f}"
            print(f"| {label} | {mean(losses):.3f} | {spread} | {mean(seconds):.1f} |", flush=True)


if __name__ == "__main__":
    main()
