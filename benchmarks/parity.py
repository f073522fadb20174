"""One training in fp32, in bf16 on one and four ranks, in FP8, with bf16 moments, and by a peer.

python -m benchmarks.parity [--steps N] [--plot FILE.png]

All start from the same weights, and read the same samples of this Python's own documentation and
source, in GPT-2's vocabulary from the hub. It fails if their validation losses end far apart.
"""

import argparse
import json
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers
from matplotlib.figure import Figure

from benchmarks.measure import ROOT, launcher
from megatron_lite.api import GPTDataset
from megatron_lite.runtime.allocator import keep_freed_memory
from megatron_lite.tools.plot_run.logs import read_curves

Curves = dict[str, dict[int, float]]  # "lm loss" and "lm loss validation", by iteration
LARGEST_GAP = 0.03
SEQ_LENGTH = 64
BATCH = 8
LEARNING_RATE = 2e-3
WARMUP_SHARE = 0.05
WEIGHT_DECAY = 0.1
SPLIT = "90,10"
EVALUATIONS = 10
EVAL_BATCHES = 10
PLOT_WINDOW = 10  # the steps whose training losses are averaged into one point


class Layout(NamedTuple):
    """The flags and the ranks of one of our runs."""

    flags: str
    ranks: int = 1


FP32 = "one process, fp32"
PARALLEL = "tensor 2 x pipeline 2, bf16"
BF16 = "one process, bf16"
FP8 = "FP8"
BF16_MOMENTS = "moments in bf16"
PEER = "transformers, fp32"
LAYOUTS = {
    FP32: Layout("--micro-batch-size 8"),
    PARALLEL: Layout(
        "--tensor-model-parallel-size 2 --sequence-parallel --pipeline-model-parallel-size 2 "
        "--micro-batch-size 4 --bf16",
        ranks=4,
    ),
    BF16: Layout("--micro-batch-size 8 --bf16"),
    FP8: Layout("--micro-batch-size 8 --bf16 --fp8-format hybrid"),
    BF16_MOMENTS: Layout(
        "--micro-batch-size 8 --bf16 --use-precision-aware-optimizer --exp-avg-dtype bf16 "
        "--exp-avg-sq-dtype bf16"
    ),
}
# The runs of each set must end close together.
SETS = [[FP32, PARALLEL, BF16, PEER], [BF16, FP8], [BF16, BF16_MOMENTS]]


def prepare(folder: Path) -> None:
    """Write the tokenized text and the initial weights that all runs share."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    texts = [*topics.values(), *(path.read_text("utf-8") for path in sources)]
    lines = [json.dumps({"text": text}) + "\n" for text in texts]
    (folder / "text.jsonl").write_text("".join(lines))
    flags = ["--input", "text.jsonl", "--output-prefix", "python", "--append-eod"]
    subprocess.run(
        [sys.executable, ROOT / "tools/preprocess_data.py", *flags], cwd=folder, check=True
    )

    torch.manual_seed(0)
    config = transformers.GPT2Config(
        n_layer=4,
        n_embd=64,
        n_head=4,
        n_positions=SEQ_LENGTH,
        use_cache=False,
        resid_pdrop=0,
        embd_pdrop=0,
        attn_pdrop=0,
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(folder / "start")


def ours(folder: Path, steps: int, layout: Layout) -> Curves:
    """Train with `pretrain_gpt.py`, and read the losses from its log."""
    flags = f"""
        --init-from-hf start --tokenizer-type GPT2BPETokenizer --data-path python_text_document
        --split {SPLIT} --seq-length {SEQ_LENGTH} --global-batch-size {BATCH} --train-iters {steps}
        --lr {LEARNING_RATE} --lr-decay-style cosine --lr-warmup-iters {int(WARMUP_SHARE * steps)}
        --weight-decay {WEIGHT_DECAY} --hidden-dropout 0 --attention-dropout 0 --log-interval 1
        --eval-interval {steps // EVALUATIONS} --eval-iters {EVAL_BATCHES} --device cpu
        --no-save --force-compile {layout.flags}"""
    words = [*launcher(layout.ranks), ROOT / "pretrain_gpt.py", *flags.split()]
    with (folder / "log").open("w") as log:
        subprocess.run([sys.executable, *words], cwd=folder, stdout=log, check=True)
    return read_curves(folder / "log")


def theirs(folder: Path, steps: int) -> Curves:
    """Train transformers' GPT-2 in a plain loop, with nothing of ours but the samples.

    AdamW, clipping and the loss are torch's, and the schedule is transformers'.
    """
    model = transformers.GPT2LMHeadModel.from_pretrained(folder / "start").train()

    def batches(part: str, count: int) -> torch.utils.data.DataLoader:
        dataset = GPTDataset(
            folder / "python_text_document",
            samples=count * BATCH,
            seq_length=SEQ_LENGTH,
            vocab_size=model.config.vocab_size,
            split=SPLIT,
            part=part,
        )
        return torch.utils.data.DataLoader(dataset, BATCH)

    def loss_of(batch: torch.Tensor) -> torch.Tensor:
        logits = model(batch[:, :-1]).logits
        next_tokens = batch[:, 1:]
        return F.cross_entropy(logits.flatten(0, 1), next_tokens.flatten())

    matrices = [parameter for parameter in model.parameters() if parameter.dim() > 1]
    vectors = [parameter for parameter in model.parameters() if parameter.dim() == 1]
    groups = [
        {"params": matrices, "weight_decay": WEIGHT_DECAY},
        {"params": vectors, "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=LEARNING_RATE, fused=True)
    schedule = transformers.get_cosine_schedule_with_warmup(
        optimizer, num_warmup_steps=int(WARMUP_SHARE * steps), num_training_steps=steps
    )

    held_out = iter(batches("valid", (EVALUATIONS + 1) * EVAL_BATCHES))
    curves: Curves = {"lm loss": {}, "lm loss validation": {}}
    keep_freed_memory(torch.device("cpu"))
    for step, batch in enumerate(batches("train", steps), start=1):
        loss = loss_of(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        curves["lm loss"][step] = loss.item()
        if step % (steps // EVALUATIONS) == 0:
            with torch.no_grad():
                losses = [loss_of(next(held_out)).item() for _ in range(EVAL_BATCHES)]
            curves["lm loss validation"][step] = sum(losses) / len(losses)
    return curves


def draw(runs: dict[str, Curves], path: Path) -> None:
    """Plot each run's training loss, and its validation loss minus the peer's."""
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    peer = runs[PEER]["lm loss validation"]
    for (label, curves), style in zip(runs.items(), ["-", "--", ":"] * 2, strict=True):
        left.plot(*_window_means(curves["lm loss"]), style, label=label)
        gaps = [curves["lm loss validation"][step] - peer[step] for step in peer]
        right.plot(list(peer), gaps, style, marker="o")
    left.set(title=f"training loss, mean of {PLOT_WINDOW} steps", xlabel="iteration")
    right.set(title="validation loss minus transformers'", xlabel="iteration")
    right.axhspan(-LARGEST_GAP, LARGEST_GAP, color="0.93", zorder=0)
    left.legend(frameon=False)
    figure.savefig(path, dpi=100)


def _window_means(curve: dict[int, float]) -> tuple[list[int], torch.Tensor]:
    """The last step and the mean loss of each complete window of PLOT_WINDOW steps."""
    last_steps = list(curve)[PLOT_WINDOW - 1 :: PLOT_WINDOW]
    losses = torch.tensor(list(curve.values()))
    windows = losses[: len(last_steps) * PLOT_WINDOW].view(-1, PLOT_WINDOW)
    return last_steps, windows.mean(dim=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help=f"a multiple of {EVALUATIONS}")
    parser.add_argument("--plot", type=Path, default="parity.png")
    args = parser.parse_args()

    runs: dict[str, Curves] = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        prepare(folder)
        for label in [*LAYOUTS, PEER]:
            print(f"training {args.steps} steps: {label}", flush=True)
            if label == PEER:
                runs[label] = theirs(folder, args.steps)
            else:
                runs[label] = ours(folder, args.steps, LAYOUTS[label])
            loss = runs[label]["lm loss validation"][args.steps]
            print(f"  validation loss {loss:.4f}", flush=True)
    draw(runs, args.plot)

    gaps = []
    for labels in SETS:
        last_losses = [runs[label]["lm loss validation"][args.steps] for label in labels]
        gap = max(last_losses) - min(last_losses)
        gaps.append(gap)
        print(f"a gap of {gap:.4f} among: {'; '.join(labels)}")
    print(f"wrote {args.plot}")
    if not all(gap <= LARGEST_GAP for gap in gaps):
        sys.exit(f"error: that is more than {LARGEST_GAP}")


if __name__ == "__main__":
    main()
