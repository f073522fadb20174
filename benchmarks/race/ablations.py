"""What each part of the preset is worth, what other ideas add, and how right its rates are."""

import math
from statistics import mean

from benchmarks.race.track import Track
from megatron_lite.arguments.preset_rules import MATRIX_RATES

PRESET = "--preset fast --no-compile"
# Layers, and the samples that they train on.
SMALL = (2, 1200)
LARGER = (4, 1800)
LARGEST = (8, 2400)

EXAMPLES = "--recipe examples/recipes"
IDEAS = "--recipe benchmarks/race/ideas"
LEFT_OUT = {
    "No induction embeddings": "--preset-without induction-embeddings",
    "No bigram table": "--preset-without bigram-embeddings",
    "No value embeddings": "--preset-without value-embedding-freq",
    "`--preset fast-llama`": "--preset fast-llama",
}
ADDED = {
    "AdamW for Muon": "--optimizer adam",
    "Skips from the first embedding": f"{IDEAS}/first_embedding.py",
    "Short convolutions": f"{EXAMPLES}/short_convolution.py",
    "Cautious decay": f"{IDEAS}/cautious_decay.py",
    "NorMuon": f"{IDEAS}/normuon.py",
    "An average of the weights": f"{IDEAS}/weight_average.py",
    "A recurrent first layer": (
        "--experimental-attention-variant gated_delta_net --linear-attention-freq 2 "
        "--linear-num-key-heads 2 --linear-num-value-heads 2 --linear-key-head-dim 32 "
        "--linear-value-head-dim 32 --value-embedding-freq 2"
    ),
}


def flags_for(size: tuple[int, int], change: str = "") -> str:
    layers, samples = size
    return f"{PRESET} --num-layers {layers} --train-samples {samples} {change}"


def print_rates(track: Track) -> None:
    """Print the loss at half and at twice the rates. `--lr` scales those of the tables too."""
    print("| Layers | Half the rates | The preset | Twice the rates |\n|---|---|---|---|")
    rate = MATRIX_RATES["muon"]
    for size in (SMALL, LARGER, LARGEST):
        changes = [f"--lr {rate / 2}", "", f"--lr {rate * 2}"]
        losses = [track.ours(flags_for(size, change), 1)[-1][1] for change in changes]
        print(f"| {size[0]} | {' | '.join(f'{loss:.3f}' for loss in losses)} |", flush=True)


def print_ablations(track: Track, seeds: tuple[int, ...]) -> None:
    """Print each change's loss at equal tokens, its cost, and its loss at equal time."""
    print(
        "| Layers | Change | Loss | Spread | Seconds | At equal time |\n|---|---|---|---|---|---|"
    )
    for size, changes in ((SMALL, LEFT_OUT | ADDED), (LARGER, LEFT_OUT)):
        layers, samples = size
        usual_loss, _, usual_seconds = _figures(track, flags_for(size), seeds)
        # What time is worth: the fall of the loss when the same model trains half as long again.
        longer_loss, _, _ = _figures(track, flags_for((layers, samples * 3 // 2)), seeds[:1])
        fall_per_log_time = (usual_loss - longer_loss) / math.log(1.5)

        for label, change in ({"The preset": ""} | changes).items():
            loss, spread, seconds = _figures(track, flags_for(size, change), seeds)
            gain = loss - usual_loss + fall_per_log_time * math.log(seconds / usual_seconds)
            figures = f"{loss:.3f} | {spread:.3f} | {seconds:.1f} | {gain:+.3f}"
            print(f"| {layers} | {label} | {figures} |", flush=True)


def _figures(track: Track, flags: str, seeds: tuple[int, ...]) -> tuple[float, float, float]:
    """The mean loss, the gap between the highest and the lowest, and the fewest seconds."""
    seconds, losses = zip(*(track.ours(flags, seed)[-1] for seed in seeds), strict=True)
    return mean(losses), max(losses) - min(losses), min(seconds)
