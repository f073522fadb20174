"""Seconds of training to a validation loss: the fast recipe, our AdamW recipe, and transformers.

python -m benchmarks.time_to_loss [--text FILE] [--target LOSS] [--seeds N] [--chart FILE.png]

Evaluation and the first step, which compiles, are not counted. The peer is nanoGPT's recipe on
transformers' GPT-2. Its rate, and then its schedule's length, are tuned on the first seed.
"""

import argparse
import math
import re
import subprocess
import sys
import sysconfig
import tempfile
import time
from itertools import accumulate, pairwise
from pathlib import Path
from statistics import mean

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.measure import ROOT
from megatron_lite.runtime.allocator import keep_freed_memory

Curve = list[tuple[float, float]]  # seconds, and the validation loss by then
FAST, ADAMW = (ROOT / f"examples/configs/shakespeare_char{x}.toml" for x in ("_fast", ""))
CHARACTERS = 1_115_394  # as many as Tiny Shakespeare has
LENGTH, BATCH, WINDOWS, STEPS = 64, 12, 2400, 2000
PEER_RATES, PEER_STEPS = (4e-3, 2e-3, 8e-3, 1e-3), (1500, 1200, 1000, 800, 600)
MARGIN = 0.02  # of the usual target, over the loss at which the AdamW recipe ends


def prepare(text: Path | None, folder: Path) -> None:
    if text is None:
        sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        text = folder / "python.txt"
        text.write_text("".join(path.read_text("utf-8") for path in sources)[:CHARACTERS], "utf-8")
    tool = ROOT / "tools/prepare_text.py"
    subprocess.run([sys.executable, tool, "--input", text, "--output-dir", folder], check=True)


def ours(folder: Path, seed: int, *flags: object) -> Curve:
    words = [sys.executable, ROOT / "pretrain_gpt.py", *flags, "--data-dir", folder]
    words += ["--seed", seed, "--log-interval", 1, "--no-save"]
    log = subprocess.run(
        list(map(str, words)), stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    steps = [float(ms) / 1000 for ms in re.findall(r"per iteration \(ms\): (\S+)", log)]
    seconds = [0, *accumulate([0, *steps[1:]])]
    losses = dict(re.findall(r"validation loss at iteration (\d+).*?value: (\S+)", log))
    return [(seconds[int(step)], float(loss)) for step, loss in losses.items()]


def peer(folder: Path, seed: int, rate: float, steps: int, target: float, limit: float) -> Curve:
    """It stops at the target, or after `limit` seconds."""
    import transformers

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    train, valid = (
        torch.from_numpy(np.fromfile(folder / name, "<u2").astype(np.int64)).unfold(
            0, LENGTH + 1, 1
        )
        for name in ("train.bin", "val.bin")
    )
    torch.manual_seed(seed)
    config = transformers.GPT2Config(
        vocab_size=int(max(train.max(), valid.max())) + 1, n_positions=LENGTH, n_embd=128,
        n_layer=4, n_head=4, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False,
        bos_token_id=0, eos_token_id=0,
    )  # fmt: skip
    model = transformers.GPT2LMHeadModel(config).to(device)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == dim], "weight_decay": decay}
        for dim, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)

    def loss_of(rows: torch.Tensor) -> torch.Tensor:
        rows = rows.to(device)
        return F.cross_entropy(model(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten())

    compiled, curve, seconds = torch.compile(loss_of), [], 0.0
    held_out = valid[torch.linspace(0, len(valid) - 1, WINDOWS).long()]
    for step in range(1, steps + 1):
        start, cosine = time.perf_counter(), math.cos(math.pi * (step - 100) / (steps - 100))
        for group in optimizer.param_groups:
            group["lr"] = rate * (step / 100 if step <= 100 else 0.55 + 0.45 * cosine)
        loss = compiled(train[torch.randint(len(train), (BATCH,))])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        seconds += (time.perf_counter() - start) * (step > 1)
        if step % (steps // 10) == 0:
            with torch.no_grad():
                curve.append((seconds, mean(float(loss_of(x)) for x in held_out.split(60))))
            if curve[-1][1] <= target or seconds > limit:
                break
    return curve


def seconds_to(target: float, curve: Curve) -> float:
    """Between two evaluations, the loss is taken to fall in a straight line."""
    for (start, before), (end, after) in pairwise([curve[0], *curve]):
        if after <= target:
            return end - (end - start) * (target - after) / (before - after or 1)
    return math.inf


def tuned_peer(folder: Path, target: float) -> tuple[float, int, Curve]:
    best, found = math.inf, (PEER_RATES[0], STEPS, [(0.0, math.inf)])

    def improves(rate: float, steps: int) -> bool:
        nonlocal best, found
        curve = peer(folder, 1, rate, steps, target, best)
        seconds = seconds_to(target, curve)
        print(f"  the peer at a rate of {rate:g} over {steps} steps: {seconds:.1f} s", flush=True)
        if is_better := seconds < best:
            best, found = seconds, (rate, steps, curve)
        return is_better

    for rate in PEER_RATES:
        improves(rate, STEPS)
    all(improves(found[0], steps) for steps in PEER_STEPS)
    return found


def draw(curves: dict[str, list[Curve]], target: float, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    for (label, runs), colour in zip(
        curves.items(), ["#1f6feb", "#bf8700", "#8c959f"], strict=True
    ):
        for n, curve in enumerate(runs):
            axes.plot(*zip(*curve, strict=True), ".-", color=colour, label=None if n else label)
    axes.axhline(target, color="black", linestyle=":", linewidth=1)
    axes.set(xlabel="seconds of training", ylabel="validation loss", xlim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def compare(
    text: Path | None = None, target: float | None = None, seeds: int = 1, chart: Path | None = None
) -> None:
    keep_freed_memory(torch.device("cpu"))
    fast, adamw, peers = [], [], []
    with tempfile.TemporaryDirectory() as name:
        prepare(text, folder := Path(name))
        for seed in range(1, seeds + 1):
            fast.append(ours(folder, seed, "--config", FAST, "--eval-interval", 50))
            adamw.append(ours(folder, seed, "--config", ADAMW, "--eval-interval", 250))
            if seed == 1:
                target = target or adamw[0][-1][1] + MARGIN
                rate, steps, first = tuned_peer(folder, target)
            peers.append(first if seed == 1 else peer(folder, seed, rate, steps, target, math.inf))
    curves = {"the fast recipe": fast, "our AdamW recipe": adamw, "transformers, tuned": peers}
    print(f"\nto a validation loss of {target:.3f}; the peer's rate is {rate:g}, for {steps} steps")
    print(f"{'':22}  seconds  over the fast one's  stops at, s  with a loss of  each seed, s")
    quickest = mean(seconds_to(target, curve) for curve in fast)
    for label, runs in curves.items():
        times, ends = [seconds_to(target, x) for x in runs], np.mean([x[-1] for x in runs], 0)
        print(
            f"{label:22}{mean(times):9.1f}{mean(times) / quickest:21.1f}{ends[0]:13.1f}"
            f"{ends[1]:16.3f}  {', '.join(f'{each:.1f}' for each in times)}"
        )
    if chart:
        draw(curves, target, chart)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="by default, this Python's own source")
    parser.add_argument("--target", type=float, help=f"by default, {MARGIN} over AdamW's last loss")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--chart", type=Path)
    compare(**vars(parser.parse_args()))
