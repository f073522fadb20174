"""CUDA graphs, replayed with real values: they change no weight, and they check themselves."""

import re
from functools import partial

import pytest
import torch

from megatron_lite.optim.optimizer import Optimizer
from megatron_lite.step.graphs import capture, passes
from tests.cuda import driver
from tests.cuda.helpers import (
    CONTEXT,
    EAGER,
    EXPERT,
    FSDP,
    FULL,
    INTERLEAVED,
    MASKED,
    NGRAMS,
    NO_GRAPHS,
    PIPELINE,
    SEQUENCE,
    SHARDED,
    SMALL,
    TENSOR,
    TINY,
    TINY_EXPERTS,
    TINY_LATENT,
    ZERO_BUBBLE,
    at_each_step,
    saved_tensors,
    train,
    with_values,
)
from tests.faults import inject, replace
from tests.ranks import ROOT
from tests.runtime.commands import as_elastic

# With dropout of both kinds, three microbatches, and rates that change at each step.
FIVE_STEPS = f"""{TINY} --train-iters 5 --global-batch-size 6 --seq-length 32 --lr 0.01
    --lr-decay-style linear --start-weight-decay 0.1 --end-weight-decay 0.5
    --weight-decay-incr-style linear"""
CAPTURED, GAVE_UP = "CUDA graphs: captured", "going on without CUDA graphs"
ASKED = "--cuda-graph-impl local"
TWO_DATA_RANKS = "--global-batch-size 12"
VALIDATED = "--eval-iters 1 --eval-interval 3"

CASES = {  # ranks, flags
    "bf16, compiled": (1, "--bf16"),
    "fp32, recomputed": (1, f"{EAGER} {FULL}"),
    "fp16, with a changing loss scale": (
        1, f"{EAGER} --fp16 --initial-loss-scale 64 --loss-scale-window 2 --z-loss-coeff 0.01",
    ),
    "documents, compiled": (1, f"--bf16 {MASKED} --reset-position-ids --eod-mask-loss"),
    "latent attention and prediction": (1, f"{EAGER} --bf16 {TINY_LATENT} --mtp-num-layers 1"),
    "experts with biases that move": (
        1, f"""{EAGER} --bf16 {TINY_EXPERTS} --moe-router-score-function sigmoid
        --moe-router-enable-expert-bias --moe-router-load-balancing-type global_aux_loss""",
    ),
    "FP8 experts": (1, f"{EAGER} --bf16 {TINY_EXPERTS} --fp8-hybrid --num-layers 1"),
    "n-grams, compiled": (1, f"--bf16 {NGRAMS} {MASKED}"),
    "Muon": (1, f"{EAGER} --bf16 --optimizer muon"),
    "a recipe": (1, f"{EAGER} --bf16 --recipe {ROOT}/tests/model/recipes/every_example.py {ASKED}"),
    "a growing batch": (1, f"{EAGER} --bf16 --global-batch-size 8 --rampup-batch-size 2 2 6"),
    "the whole step": (1, f"{EAGER} --bf16 --cuda-graph-scope full_iteration"),
    "data": (2, f"{EAGER} --bf16 {TWO_DATA_RANKS} {MASKED} --rollback-on-spike"),
    "sharded optimizer, validated": (2, f"{EAGER} --bf16 {TWO_DATA_RANKS} {SHARDED} {VALIDATED}"),
    "fully sharded, Muon": (
        2, f"{EAGER} --bf16 {TWO_DATA_RANKS} {FSDP} --num-layers 3 --optimizer muon",
    ),
    "tensor": (2, f"{EAGER} --bf16 {TENSOR} 2"),
    "sequence": (2, f"{EAGER} --bf16 {SEQUENCE}"),
    "context": (2, f"{EAGER} --bf16 {CONTEXT} 2"),
    "interleaved pipeline": (2, f"{EAGER} {INTERLEAVED} --num-layers 4 --global-batch-size 4"),
    "zero bubble": (2, f"{EAGER} --bf16 {PIPELINE} 2 {ZERO_BUBBLE} {VALIDATED}"),
}  # fmt: skip


def _count_replays():
    return at_each_step(partial(driver.count, "replays"))


def assert_same_weights(folder, other):
    """Bit for bit, since the simulated kernels always add in one order."""
    states = "weight", "exp_avg", "exp_avg_sq", "momentum"
    expected = saved_tensors(other, *states)
    for name, x in saved_tensors(folder, *states).items():
        assert torch.equal(x, expected[name]), name


def logged_steps(run):
    """All of each line from the learning rate on, with any auxiliary losses and metrics."""
    return re.findall(r"learning rate: .*", run.stdout)


@pytest.mark.parametrize("case", CASES)
def test_five_steps_with_graphs_give_the_weights_of_five_without(case, tmp_path):
    ranks, flags = CASES[case]
    flags = f"{FIVE_STEPS} {flags}"
    run = with_values(f"{flags} --save {tmp_path}/on", ranks, before=_count_replays)
    assert CAPTURED in run.stdout
    for replays in run.results:
        assert 0 == replays[0] < replays[1] < replays[2] < replays[3] < replays[4]
    plain = with_values(f"{flags} --save {tmp_path}/off {NO_GRAPHS}", ranks)
    assert CAPTURED not in plain.stdout
    assert_same_weights(tmp_path / "on", tmp_path / "off")
    assert run.evaluations == plain.evaluations
    assert logged_steps(run) == logged_steps(plain) != []


def test_graphs_replay_an_elastic_jobs_padding_in_a_growing_batch(tmp_path):
    flags = f"{FIVE_STEPS} {EAGER} --bf16 {TINY_EXPERTS} --num-layers 1 --rampup-batch-size 4 2 8"
    run = with_values(f"{flags} --save {tmp_path}/on", 2, environment=as_elastic(2, 3))
    assert CAPTURED in run.stdout and "padding" in run.stdout
    plain = with_values(
        f"{flags} --save {tmp_path}/off {NO_GRAPHS}", 2, environment=as_elastic(2, 3)
    )
    assert_same_weights(tmp_path / "on", tmp_path / "off")
    assert logged_steps(run) == logged_steps(plain) != []


@pytest.fixture(scope="module")
def without_graphs(tmp_path_factory):
    """The flags of a run on two ranks, and the folder of its last checkpoint."""
    flags = f"{FIVE_STEPS} {EAGER} --bf16 {TWO_DATA_RANKS} {SHARDED} --num-layers 1 {VALIDATED}"
    folder = tmp_path_factory.mktemp("plain")
    with_values(f"{flags} --save {folder} {NO_GRAPHS}", 2)
    return flags, folder


def test_a_resumed_run_gives_them_too(without_graphs, tmp_path):
    flags, expected = without_graphs
    flags += f" --save {tmp_path} --load {tmp_path} --async-save --save-interval 1"
    for steps in ([1, 2, 3], [4, 5]):
        run = with_values(f"{flags} --exit-interval 3", 2)
        assert list(run.losses) == steps and CAPTURED in run.stdout
    assert_same_weights(tmp_path, expected)


def _in_each_capture(fault):
    """On the second rank, after a microbatch's passes."""

    def faulty(outcome, model, *_, **__):
        loss, _metrics = outcome
        if model.groups.rank == 1:
            fault(loss)

    inject(passes, "forward_backward", after=faulty)


def _forget_the_seeds():
    replace(capture.BlockGenerators, "seed", lambda *_: None)


def _lose_a_captured_update():
    def faulty(update, optimizer, rates):
        if torch.cuda.is_current_stream_capturing():
            return optimizer.gradient_norm()
        return update(optimizer, rates)

    inject(Optimizer, "update", instead=faulty)


def _fail_the_second_capture():
    """As after a validation, when the graphs have been checked."""
    calls = []

    def faulty(*_, **__):
        calls.append(None)
        if len(calls) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory")

    inject(passes, "forward_backward", before=faulty)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (partial(_in_each_capture, float), "capture failed"),
        (_fail_the_second_capture, "capture failed with 'CUDA out of memory'"),
        (_forget_the_seeds, "a replay gave other results"),
        (_lose_a_captured_update, "a replay gave other results"),
    ],
    ids=["a wait of the host", "a later capture", "other dropout masks", "a lost update"],
)
def test_after_a_fault_all_ranks_go_on_without_graphs(fault, reason, without_graphs, tmp_path):
    flags, expected = without_graphs
    run = with_values(f"{flags} --save {tmp_path}", 2, before=fault, may_lose_graphs=True)
    assert run.stdout.count(GAVE_UP) == 1 and reason in run.stdout, run.stdout
    assert not run.stderr
    assert_same_weights(tmp_path, expected)


def _note_the_memory_that_is_reserved(fault):
    if fault:
        _in_each_capture(fault)

    def reserved():
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    return at_each_step(reserved)


def test_a_failed_capture_gives_its_memory_back():
    flags = f"{SMALL} {EAGER} --bf16 --seq-length 2048 --micro-batch-size 8 --train-iters 4"
    held = train(flags, 2, before=partial(_note_the_memory_that_is_reserved, None)).results[1]
    failing = partial(_note_the_memory_that_is_reserved, float)
    failed = train(flags, 2, before=failing, may_lose_graphs=True).results[1]
    assert failed[-1] - failed[0] < 0.3 * (held[-1] - held[0])


def test_steps_that_overflow_put_the_check_off():
    flags = f"{FIVE_STEPS} {EAGER} --fp16 --initial-loss-scale {2**22} --hysteresis 1"
    run = with_values(f"{flags} --train-iters 9 --num-layers 1", before=_count_replays)
    skipped = list(run.figures("number of skipped iterations").values())
    assert skipped[:2] == [1, 1]
    assert [count > 0 for count in run.results[0]] == [n >= skipped.index(0) for n in range(9)]


WARMING = """
from megatron_lite.api import MLP, Recipe

class Warming(MLP):
    calls = 0

    def forward(self, x):
        {owner}.calls += 1
        return super().forward(x) * (1 + self.calls / 10**6)

recipe = Recipe(mlp=Warming)
"""


@pytest.mark.parametrize(
    ("owner", "flags", "reason"),
    [("Warming", "", "give --cuda-graph-impl local"), ("self", ASKED, "changes mlp.calls")],
)
def test_a_recipe_that_counts_its_calls_is_not_captured(owner, flags, reason, tmp_path):
    (tmp_path / "warming.py").write_text(WARMING.format(owner=owner))
    flags = f"{FIVE_STEPS} {EAGER} --recipe {tmp_path}/warming.py {flags}"
    run = with_values(flags, before=_count_replays)
    assert reason in run.stdout and run.results == [[0] * 5]


@pytest.mark.parametrize(
    ("ranks", "flags", "reason"),
    [
        (2, f"--bf16 --num-experts 4 {EXPERT}", "how many tokens go to each rank's experts"),
        (1, "--fp16 --num-experts 4", "no grouped product"),
        (2, "--distributed-backend gloo", "gloo's collectives"),
        (1, "--log-straggler", "--log-straggler"),
    ],
)
def test_a_run_that_cannot_be_captured_says_why(ranks, flags, reason):
    run = train(f"{SMALL} {EAGER} {flags}", ranks, before=_count_replays)
    assert "CUDA graphs: none, since" in run.stdout and reason in run.stdout
    assert run.results == [[0, 0, 0]] * ranks


@pytest.mark.parametrize(
    ("flags", "replays"),
    [
        ("", [0, 10, 19, 28]),  # eight microbatches and the update, which is rehearsed once
        ("--enable-cuda-graph --cuda-graph-warmup-steps 3", [0, 0, 0, 10]),
        ("--cuda-graph-impl local --cuda-graph-modules full_iteration", [0, 3, 5, 7]),
        (NO_GRAPHS, [0, 0, 0, 0]),
    ],
)
def test_megatrons_flags_say_what_is_captured_and_when(flags, replays):
    run = train(f"{SMALL} {EAGER} --train-iters 4 {flags}", before=_count_replays)
    assert run.results == [replays]
