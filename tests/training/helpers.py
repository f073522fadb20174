"""Flags, names and readers that the tests of training share."""

import json
import socket

HOST = socket.gethostname()
TINY = (
    "--num-layers 1 --hidden-size 16 --num-attention-heads 2 --seq-length 8 --micro-batch-size 2 "
    "--hidden-dropout 0 --attention-dropout 0 --tokenizer-type NullTokenizer --log-interval 1 "
    "--eval-iters 0 --split 1 --load run --save run"
)
STEADY = f"{TINY} --vocab-size 3000 --lr 0.01 --override-opt_param-scheduler --global-batch-size 4"
TRANSITIONS = "--phase-transition-iterations"


def metrics_of(folder, kind="step"):
    """The lines of one kind, or with None of all kinds, in a run's metrics.jsonl."""
    lines = [json.loads(text) for text in (folder / "metrics.jsonl").read_text().splitlines()]
    return [line for line in lines if kind in (None, line["kind"])]


def details_of(folder):
    """Each figure of a layer or a source in a run's metrics.jsonl, by its step and its name."""
    steps = metrics_of(folder)
    return {(x["iteration"], name): x[name] for x in steps for name in x if "/" in name}
