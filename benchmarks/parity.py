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
LENGTH, BATCH, RATE, DECAY, SPLIT = 64, 8, 2e-3, 0.1, "90,10"
EVALUATIONS, EVAL_BATCHES, WARMUP_SHARE = 10, 10, 0.05
BF16, PEER = "one process, bf16", "transformers, fp32"
LAYOUTS = {
    "one process, fp32": (1, "--micro-batch-size 8"),
    "tensor 2 x pipeline 2, bf16": (
        4,
        "--tensor-model-parallel-size 2 --sequence-parallel --pipeline-model-parallel-size 2 "
        "--micro-batch-size 4 --bf16",
    ),
    BF16: (1, "--micro-batch-size 8 --bf16"),
    "FP8": (1, "--micro-batch-size 8 --bf16 --fp8-format hybrid"),
    "moments in bf16": (
        1,
        "--micro-batch-size 8 --bf16 --use-precision-aware-optimizer --exp-avg-dtype bf16 "
        "--exp-avg-sq-dtype bf16",
    ),
}
# The runs of each set must end close together.
SETS = [[*list(LAYOUTS)[:3], PEER], [BF16, "FP8"], [BF16, "moments in bf16"]]


def prepare(folder: Path) -> None:
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    texts = [*topics.values(), *(path.read_text("utf-8") for path in sources)]
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": x}) + "\n" for x in texts))
    flags = ["--input", "text.jsonl", "--output-prefix", "python", "--append-eod"]
    subprocess.run(
        [sys.executable, ROOT / "tools/preprocess_data.py", *flags], cwd=folder, check=True
    )
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        n_layer=4, n_embd=64, n_head=4, n_positions=LENGTH, use_cache=False,
        resid_pdrop=0, embd_pdrop=0, attn_pdrop=0,
    )  # fmt: skip
    transformers.GPT2LMHeadModel(config).save_pretrained(folder / "start")


def ours(folder: Path, steps: int, ranks: int, layout: str) -> Curves:
    flags = f"""
        --init-from-hf start --tokenizer-type GPT2BPETokenizer --data-path python_text_document
        --split {SPLIT} --seq-length {LENGTH} --global-batch-size {BATCH} --train-iters {steps}
        --lr {RATE} --lr-decay-style cosine --lr-warmup-iters {int(WARMUP_SHARE * steps)}
        --weight-decay {DECAY} --hidden-dropout 0 --attention-dropout 0 --log-interval 1
        --eval-interval {steps // EVALUATIONS} --eval-iters {EVAL_BATCHES} --device cpu
        --no-save --force-compile {layout}"""
    words = [*launcher(ranks), ROOT / "pretrain_gpt.py", *flags.split()]
    with (folder / "log").open("w") as log:
        subprocess.run([sys.executable, *words], cwd=folder, stdout=log, check=True)
    return read_curves(folder / "log")


def theirs(folder: Path, steps: int) -> Curves:
    """Nothing of ours but the samples: torch's AdamW, clipping and loss, transformers' schedule."""

    def batches(part: str, count: int) -> torch.utils.data.DataLoader:
        dataset = GPTDataset(
            folder / "python_text_document", samples=count * BATCH, seq_length=LENGTH,
            vocab_size=model.config.vocab_size, split=SPLIT, part=part,
        )  # fmt: skip
        return torch.utils.data.DataLoader(dataset, BATCH)

    def loss_of(batch: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(model(batch[:, :-1]).logits.flatten(0, 1), batch[:, 1:].flatten())

    model = transformers.GPT2LMHeadModel.from_pretrained(folder / "start").train()
    matrices = [parameter for parameter in model.parameters() if parameter.dim() > 1]
    vectors = [parameter for parameter in model.parameters() if parameter.dim() == 1]
    sets = [{"params": matrices, "weight_decay": DECAY}, {"params": vectors, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(sets, lr=RATE, fused=True)
    schedule = transformers.get_cosine_schedule_with_warmup(
        optimizer, int(WARMUP_SHARE * steps), steps
    )
    held_out = iter(batches("valid", (EVALUATIONS + 1) * EVAL_BATCHES))
    curves: Curves = {"lm loss": {}, "lm loss validation": {}}
    keep_freed_memory(torch.device("cpu"))
    for step, batch in enumerate(batches("train", steps), 1):
        loss = loss_of(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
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
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    peer = runs[PEER]["lm loss validation"]
    for (label, curves), style in zip(runs.items(), ["-", "--", ":"] * 2, strict=True):
        steps, losses = [*curves["lm loss"]], torch.tensor([*curves["lm loss"].values()])
        left.plot(
            steps[9::10], losses[: len(steps) // 10 * 10].view(-1, 10).mean(1), style, label=label
        )
        gaps = [curves["lm loss validation"][n] - peer[n] for n in peer]
        right.plot([*peer], gaps, style, marker="o")
    left.set(title="training loss, mean of 10 steps", xlabel="iteration")
    right.set(title="validation loss minus transformers'", xlabel="iteration")
    right.axhspan(-LARGEST_GAP, LARGEST_GAP, color="0.93", zorder=0)
    left.legend(frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help=f"a multiple of {EVALUATIONS}")
    parser.add_argument("--plot", type=Path, default="parity.png")
    args = parser.parse_args()
    runs = {}
    with tempfile.TemporaryDirectory() as name:
        prepare(folder := Path(name))
        for label in [*LAYOUTS, PEER]:
            print(f"training {args.steps} steps: {label}", flush=True)
            layout = LAYOUTS.get(label)
            runs[label] = (
                ours(folder, args.steps, *layout) if layout else theirs(folder, args.steps)
            )
            print(f"  validation loss {runs[label]['validation'][args.steps]:.4f}", flush=True)
    draw(runs, args.plot)
    ends = [[runs[label]["lm loss validation"][args.steps] for label in labels] for labels in SETS]
    gaps = [max(each) - min(each) for each in ends]
    for labels, gap in zip(SETS, gaps, strict=True):
        print(f"a gap of {gap:.4f} among: {'; '.join(labels)}")
    print(f"wrote {args.plot}")
    if not all(gap <= LARGEST_GAP for gap in gaps):
        sys.exit(f"error: that is more than {LARGEST_GAP}")


if __name__ == "__main__":
    main()
