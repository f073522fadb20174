"""The loss of a distilled student after a share of the tokens, beside its undistilled loss.

python -m benchmarks.distillation FOLDER [--share 0.7] [--seed N] [--keep FOLDER]

FOLDER holds train.bin, val.bin and tokenizer.json. A teacher is trained first. The undistilled
student then tries several learning rates, and the distilled one takes the best of those. Each run
has a schedule of its own length, and is scored on all of val.bin.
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
STUDENT_RATES = (0.005, 0.01, 0.02)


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


def compare(folder: Path, teacher: Path, share: float, seed: int) -> None:
    data = f"--data-dir {folder} --tokenizer-type HuggingFaceTokenizer --tokenizer-model {folder}"
    flags = f"{data} {TEACHER} --save {teacher} --load {teacher}"
    train("teacher", flags, steps=TEACHER_STEPS, batch=TEACHER_BATCH, rate=TEACHER_RATE)

    student = f"{data} {STUDENT} --seed {seed} --no-save"
    losses = {
        rate: train("undistilled", student, steps=STUDENT_STEPS, batch=STUDENT_BATCH, rate=rate)
        for rate in STUDENT_RATES
    }
    best = min(losses, key=losses.__getitem__)
    steps = int(share * STUDENT_STEPS)
    flags = f"{student} --teacher {teacher}"
    distilled = train("distilled", flags, steps=steps, batch=STUDENT_BATCH, rate=best)
    verdict = "reaches" if distilled <= losses[best] else "does not reach"
    print(f"with {share} of the tokens, the student {verdict} its undistilled loss")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--share", type=float, default=0.7, help="of the undistilled run's tokens")
    parser.add_argument("--seed", type=int, default=1, help="of the students")
    parser.add_argument("--keep", type=Path, help="a folder for the teacher, to use it again")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        compare(given.folder, given.keep or Path(scratch), given.share, given.seed)


if __name__ == "__main__":
    main()
