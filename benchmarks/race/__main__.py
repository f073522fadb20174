"""The race for a validation loss: `--preset fast` against nanochat's recipe, and its ablations.

python -m benchmarks.race [PART ...] [--text FILE] [--folder FOLDER] [--chart FILE.png]

Seconds are those of one thread's CPU time. Validation and the first step are left out.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import mean

from benchmarks.race import ablations
from benchmarks.race.corpus import write_corpus
from benchmarks.race.track import Curve, Track, seconds_to

SEEDS = (1, 2, 3)
NANOCHAT_LOSS = 3.296  # nanochat's own code, tuned, on the standard library of Python 3.11.7

SMALL_PEER = "--batch 16 --steps 250 --rate 1.4 --points 10"
SMALL_OURS = "--config examples/configs/race.toml --eval-interval 50"
PEER_TUNING = ("--rate 0.67", "--rate 1", "--rate 1.5", "--batch 16 --steps 250 --rate 2")
# Ten times the arithmetic of the small peer.
LARGE_PEER = "--layers 8 --hidden 256 --steps 900 --rate 1.1 --points 9"
LARGE_OURS = "--preset fast --num-layers 8 --train-samples 10000 --eval-interval 160"

PARTS = ("small", "large", "tuning", "rates", "ablations")


def race(track: Track, peer_flags: str, our_flags: str, seeds: tuple[int, ...]) -> dict:
    """Run both sides in turn, and print the seconds that each takes to the peer's last loss."""
    peers = []
    ours = []
    for seed in seeds:
        peers.append(track.peer(peer_flags, seed))
        ours.append(track.ours(our_flags, seed))

    peer_seconds = mean(curve[-1][0] for curve in peers)
    peer_loss = mean(curve[-1][1] for curve in peers)
    print(f"the peer ends at {peer_loss:.3f} after {peer_seconds:.1f} s: {_ends(peers)}")
    print(f"ours ends at {mean(curve[-1][1] for curve in ours):.3f}: {_ends(ours)}")
    seconds = mean(seconds_to(peer_loss, curve) for curve in ours)
    print(f"ours reaches {peer_loss:.3f} in {seconds:.1f} s, {seconds / peer_seconds:.2f} of that")
    return {"--preset fast": ours, "nanochat's recipe": peers}


def _ends(curves: list[Curve]) -> str:
    return ", ".join(f"{curve[-1][1]:.3f} in {curve[-1][0]:.1f} s" for curve in curves)


def draw(races: dict[str, dict[str, list[Curve]]], path: Path) -> None:
    """Draw each race's curves in a panel, with a line at the loss at which the peer ends."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.5 * len(races), 3.4), layout="constrained")
    panels = figure.subplots(1, len(races), squeeze=False)[0]
    for axes, (title, sides) in zip(panels, races.items(), strict=True):
        for (label, curves), colour in zip(sides.items(), ["#1f6feb", "#8c959f"], strict=True):
            for curve in curves:
                lines = axes.plot(*zip(*curve, strict=True), ".-", color=colour)
            lines[0].set_label(label)
        axes.axhline(mean(curve[-1][1] for curve in curves), color="black", linestyle=":")
        axes.set(title=title, xlabel="seconds of training", ylabel="validation loss")
        axes.set_xlim(left=0)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def run(parts: list[str], track: Track, chart: Path | None) -> None:
    races = {}
    if "small" in parts:
        races["The small race"] = race(track, SMALL_PEER, SMALL_OURS, SEEDS)
        curves = [track.ours(SMALL_OURS, seed) for seed in SEEDS]
        seconds = mean(seconds_to(NANOCHAT_LOSS, curve) for curve in curves)
        print(f"ours reaches {NANOCHAT_LOSS}, nanochat's on the usual corpus, in {seconds:.1f} s")
    if "large" in parts:
        races["Eight layers"] = race(track, LARGE_PEER, LARGE_OURS, SEEDS[:1])
    if "tuning" in parts:
        for flags in PEER_TUNING:
            print(f"the peer with {flags}: {_ends([track.peer(flags, SEEDS[0])])}")
    if "rates" in parts:
        ablations.print_rates(track)
    if "ablations" in parts:
        ablations.print_ablations(track, SEEDS)
    if chart and races:
        draw(races, chart)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["small"], help=f"of {', '.join(PARTS)}")
    parser.add_argument("--text", type=Path, help="by default, this Python's standard library")
    parser.add_argument("--folder", type=Path, help="keeps the corpus and the finished runs")
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()
    if not set(args.parts) <= set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}")
    with tempfile.TemporaryDirectory() as temporary:
        folder = (args.folder or Path(temporary)).resolve()
        if not (folder / "train.bin").exists():
            write_corpus(folder, args.text)
        run(args.parts, Track(folder), args.chart)


if __name__ == "__main__":
    main()
