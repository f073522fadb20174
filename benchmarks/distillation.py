"""The loss of a distilled student after a share of the tokens, beside its undistilled loss.

python -m benchmarks.distillation FOLDER [--share 0.7] [--seeds N] [--keep FOLDER]

FOLDER holds train.bin, val.bin and tokenizer.json. A teacher is trained first. The undistilled
student then tries several learning rates, and all later runs take the best of those. Each run has a
schedule of its own length, and is scored on all of val.bin.
"""

import argparse
import contextlib
import io
import tempfile
import time
from pathlib import Path

import pretrain_gpt

COMMON = """--seq-length 128 --position-embedding-type rope --normalization RMSNorm --qk-layernorm
    --embedding-norm --swiglu --disable-bias-linear --init-method-std 0.1 --hidden-dropout 0
    --attention-dropout 0 --optimizer muon --muon-momentum 0.85 --muon-use-nesterov
    --muon-scale-mode shape_scaling --lr-scale *norm*=0.1 --lr-decay-style linear --adam-beta2 0.99
    --weight-decay 0 --decoupled-min-lr 0 --no-compile --full-validation --eval-interval 100000"""
TEACHER = "--num-layers 2 --hidden-size 128 --ffn-hidden-size 256 --num-attention-heads 4"
STUDENT = "--num-layers 2 --hidden-size 64 --ffn-hidden-size 128 --num-attention-heads 2"
TEACHER_STEPS = 800
TEACHER_BATCH = 12
STUDENT_STEPS = 500
STUDENT_BATCH = 4
TEACHER_RATE = 0.02
STUDENT_RATES = (0.01, 0.02, 0.04)


def train(label: str, flags: str, *, steps: int, batch: int, rate: float) -> float:
    """Train one model, print a line on it, and return its validation loss."""
    words = f"{COMMON} {flags} --train-iters {steps} --micro-batch-size {batch}".split()
    words += ["--lr", str(rate), "--decoupled-lr", str(rate)]
    start = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        loss = pretrain_gpt.main(words).validation_loss
    seconds = time.process_time() - start
    assert loss is not None
    tokens = steps * batch * 128
    print(f"{label:20} rate {rate:<6} {tokens:9,} tokens  loss {loss:.3f}  {seconds:.0f} CPU s")
    return loss


def train_student(label: str, flags: str, *, seed: int, rate: float, share: float = 1.0) -> float:
    """Train a student on a share of the tokens, and return its validation loss."""
    flags = f"{flags} {STUDENT} --seed {seed} --no-save"
    steps = round(share * STUDENT_STEPS)
    return train(f"{label}, seed {seed}", flags, steps=steps, batch=STUDENT_BATCH, rate=rate)


def compare(folder: Path, teacher: Path, share: float, seeds: int) -> None:
    data = f"--data-dir {folder} --tokenizer-type HuggingFaceTokenizer --tokenizer-model {folder}"
    flags = f"{data} {TEACHER} --save {teacher} --load {teacher}"
    train("teacher", flags, steps=TEACHER_STEPS, batch=TEACHER_BATCH, rate=TEACHER_RATE)

    by_rate = {
        rate: train_student("undistilled", data, seed=1, rate=rate) for rate in STUDENT_RATES
    }
    rate = min(by_rate, key=by_rate.__getitem__)
    if rate in (min(STUDENT_RATES), max(STUDENT_RATES)):
        print("the best rate is at an end of those tried, so the undistilled loss may be too high")
    undistilled = {1: by_rate[rate]}
    for seed in range(2, seeds + 1):
        undistilled[seed] = train_student("undistilled", data, seed=seed, rate=rate)

    reached = 0
    for seed, target in undistilled.items():
        flags = f"{data} --teacher {teacher}"
        if train_student("distilled", flags, seed=seed, rate=rate, share=share) <= target:
            reached += 1
    print(f"with {share} of the tokens, {reached} of {seeds} students reach their undistilled loss")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--share", type=float, default=0.7, help="of the undistilled run's tokens")
    parser.add_argument("--seeds", type=int, default=3, help="how many pairs of students")
    parser.add_argument("--keep", type=Path, help="a folder for the teacher, to use it again")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        compare(given.folder, given.keep or Path(scratch), given.share, given.seeds)


if __name__ == "__main__":
    main()
