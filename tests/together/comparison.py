"""Running a draw, and comparing its two halves with the run of one process."""

import re
import shutil
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.data.helpers import write_dataset
from tests.ranks import REFERENCE, train
from tests.stores import Bucket
from tests.together.dice import value_of
from tests.together.draws import INPUTS, OWN_TEACHER, REFERENCE_TEACHERS

STEPS = 4
BASE = f"""--seq-length 16 --global-batch-size 8 --train-iters {STEPS} --log-interval 1
    --eval-iters 1 --eval-interval {STEPS} --split 90,10
    --vocab-file {INPUTS}/vocab.json --merge-file {INPUTS}/merges.txt"""
TEACHER = f"""--data-path {INPUTS}/a_text_document --micro-batch-size 8 --train-iters 1 --lr 0.003
    --eval-iters 0 --save {INPUTS}/{OWN_TEACHER}"""
ROUNDING_FLAGS = r"--((exp-avg|fp8)\S* \S+|\S*(bf16|fp16))"


class Refused(Exception):
    """A run was refused before its first step, with a reason that names a flag or a line."""


def compare(drawn, s3_server):
    """Assert that a draw's curves agree. Returns the reason if a run was refused, or else ""."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            alone, first, second = _train_three_times(drawn, Path(scratch), s3_server)
        except Refused as refusal:
            return str(refusal)

    assert (list(first.losses), list(second.losses)) == ([1, 2], [3, 4])
    if "--teacher" in drawn.flags and "--teacher has no effect" not in alone.stdout:
        assert list(alone.figures("distillation loss")) == [1, 2, 3, 4]
    near = {"abs": drawn.tolerance}
    tolerances = {
        "lm loss": near,
        "distillation loss": near,
        "objective loss": near,
        "grad norm": {"abs": 0.002, "rel": 10 * drawn.tolerance},
    }
    for label, tolerance in tolerances.items():
        found = first.figures(label) | second.figures(label)
        expected = alone.figures(label)
        assert found == pytest.approx(expected, **tolerance), (label, found, expected)
    found, expected = (run.evaluations[str(STEPS)] for run in (second, alone))
    assert found == pytest.approx(expected, **near), ("validation", found, expected)
    return ""


def only_routing_parted(drawn, s3_server):
    """Whether a draw's curves part only because rounding sends some tokens to other experts.

    Layouts round differently under 32 bits, and a router's choice can turn on the last bit. That
    is the cause only if the draw agrees in fp32, and agrees as drawn once all experts are chosen.
    """
    if not (drawn.is_rounded and "--num-experts" in f"{drawn.inherited} {drawn.teacher}"):
        return False
    in_fp32 = replace(drawn, job=re.sub(ROUNDING_FLAGS, "", drawn.job))
    with_no_choice = replace(
        drawn,
        inherited=_with_all_experts(drawn.inherited),
        teacher=_with_all_experts(drawn.teacher),
    )
    try:
        return not any(compare(variant, s3_server) for variant in (in_fp32, with_no_choice))
    except AssertionError:
        return False


def _with_all_experts(flags):
    experts = value_of("--num-experts", flags)
    if not experts:
        return flags
    return f"{flags} --moe-router-group-topk 0 --moe-router-topk {experts}"


def _train_three_times(drawn, scratch, s3_server):
    """The whole run on one process and a disk, and then its two halves."""
    inputs = scratch / "inputs"
    _write_inputs(drawn, inputs)
    if drawn.teacher:
        _train(f"{TEACHER} {drawn.teacher}", 1, inputs, scratch)
    runs = [_train(f"{drawn.flags} --no-save", 1, inputs, scratch)]

    with Bucket(s3_server) if drawn.is_in_store else nullcontext() as bucket:
        folder = scratch / "run"
        if bucket:
            inputs = bucket.upload(inputs, "inputs")
            folder = f"{bucket.url}/run"
        saving = f"--save {folder} --load {folder} --exit-interval {STEPS // 2}"
        resuming = drawn.flags if drawn.repeats_flags else drawn.job
        for flags, layout in zip((drawn.flags, resuming), drawn.layouts, strict=True):
            flags = f"{flags} {layout.flags} {saving}"
            runs.append(_train(flags, layout.ranks, inputs, scratch, bucket))
    return runs


def _train(flags, ranks, inputs, scratch, bucket=None):
    """Run a job as on a new machine, in an empty folder and with an empty cache."""
    home = tempfile.mkdtemp(dir=scratch)
    environment = bucket.environment(home) if bucket else {"XDG_CACHE_HOME": home}
    flags = f"{BASE} {flags}".replace(INPUTS, str(inputs))
    run = train(flags, ranks, cwd=home, environment=environment)
    if any(run.codes) and not run.losses:
        assert re.search(r"--\w|\.py, line", run.refused().stderr), run.stderr
        raise Refused(run.stderr.strip())
    return run.succeeded()


def _write_inputs(drawn, folder):
    folder.mkdir()
    for pattern in ("?_text_document.*", "vocab.json", "merges.txt"):
        for path in REFERENCE.glob(pattern):
            shutil.copy(path, folder)
    for name in REFERENCE_TEACHERS:
        if name in drawn.flags:
            shutil.copytree(REFERENCE / name, folder / name)

    # Conversations of 2 to 14 tokens, of which the later half is the answer.
    conversations = (np.arange(n, n + 2 + n % 13) for n in range(300))
    marked = [np.where(ids < ids.mean(), ~ids, ids) for ids in conversations]
    write_dataset(folder / "chat", marked, "<i4")
