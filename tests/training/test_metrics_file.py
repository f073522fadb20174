"""`metrics.jsonl` and the counts of `Result`, across restarts, branches and rollbacks."""

import json
import re
import time

import pytest

from megatron_lite.training import setup
from megatron_lite.training.checkpoints import Checkpoints
from megatron_lite.training.evaluation import Evaluator
from megatron_lite.training.logging.metrics_file import MetricsWriter
from tests.faults import inject, replace
from tests.ranks import FROM_SEED, train
from tests.training.helpers import metrics_of

EIGHT = f"{FROM_SEED} --train-iters 8 --eval-interval 4 --eval-iters 1 --save-interval 2"
TIMES = ("seconds", "seconds left", "step seconds", "tokens per second")


def without_times(folder):
    lines = [line for line in metrics_of(folder, kind=None) if line["kind"] != "start"]
    return [{name: x for name, x in line.items() if name not in TIMES} for line in lines]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return train(f"{EIGHT} --save {folder}").succeeded(), folder


def test_each_step_and_evaluation_has_a_line_with_the_counts_of_the_result(unbroken):
    run, folder = unbroken
    [result] = run.results
    [start] = metrics_of(folder, "start")
    steps = metrics_of(folder)
    assert {line["version"] for line in metrics_of(folder, kind=None)} == {1}
    assert f"model: {result.parameters:,} parameters" in run.stdout
    assert start["parameters"] == result.parameters == result.active_parameters
    assert start["settings"]["train_iters"] == 8
    assert {x["iteration"]: x["lm loss"] for x in steps} == pytest.approx(run.losses, abs=1e-6)

    batch_tokens = 8 * start["settings"]["seq_length"]
    assert [line["tokens"] for line in steps] == [batch_tokens * n for n in range(1, 9)]
    last = steps[-1]
    assert (last["tokens"], last["flops"]) == (result.tokens, result.flops)
    assert last["seconds"] == result.seconds
    assert (
        last["seconds left"] == 0 < steps[3]["seconds left"] == pytest.approx(steps[3]["seconds"])
    )
    planned = train(f"{EIGHT} --dry-run").succeeded().stdout
    assert f"{result.flops:.3e}" == re.search(r"FLOPs a step, (\S+) in all", planned)[1]

    validations = metrics_of(folder, "evaluation")
    losses = {str(line["iteration"]): line["lm loss validation"] for line in validations}
    assert losses == pytest.approx({n: run.evaluations[n] for n in ("4", "8")}, abs=1e-6)
    validation, test = metrics_of(folder, "final")
    assert validation["lm loss validation (final)"] == result.validation_loss
    assert test["lm loss test"] == result.test_loss


def test_a_restart_sets_undone_and_torn_lines_aside_and_reads_as_one_run(unbroken, tmp_path):
    flags = f"{EIGHT} --save {tmp_path} --load {tmp_path}"
    train(f"{flags} --exit-interval 6").succeeded()
    with open(tmp_path / "metrics.jsonl", "a") as file:
        file.write('{"version": 1, "kind": "st')
    [result] = train(f"{flags} --ckpt-step 4").succeeded().results
    assert without_times(tmp_path) == without_times(unbroken[1])
    assert result.flops == unbroken[0].results[0].flops
    seconds = [line["seconds"] for line in metrics_of(tmp_path)]
    assert seconds == sorted(set(seconds))
    *undone, torn = (tmp_path / "metrics.superseded.jsonl").read_text().splitlines()
    assert [json.loads(line)["iteration"] for line in undone] == [5, 6] and torn.endswith('"st')

    train(flags).succeeded()  # which only repeats the final evaluations
    assert without_times(tmp_path) == without_times(unbroken[1])


def test_a_branch_begins_with_its_parents_lines_and_every_rank_has_the_counts(unbroken, tmp_path):
    run, parent = unbroken
    before = (parent / "metrics.jsonl").read_bytes()
    branch = train(f"{EIGHT} --load {parent} --ckpt-step 6 --save {tmp_path}", 2).succeeded()
    assert metrics_of(tmp_path)[:6] == metrics_of(parent)[:6]
    assert [line["iteration"] for line in metrics_of(tmp_path)] == list(range(1, 9))
    assert {result.tokens for result in branch.results} == {run.results[0].tokens}
    assert (parent / "metrics.jsonl").read_bytes() == before


def slow_saves_and_validations():
    """Make the clock jump by 1,000 seconds at each start, save and validation."""
    clock = time.perf_counter
    jumps = []
    replace(time, "perf_counter", lambda: clock() + sum(jumps))
    for owner, name in ((Checkpoints, "begin"), (Checkpoints, "save"), (Evaluator, "validate")):
        inject(owner, name, before=lambda *_, **__: jumps.append(1000))


def test_the_seconds_leave_out_starting_saving_and_validating(tmp_path):
    run = train(f"{EIGHT} --save {tmp_path}", before=slow_saves_and_validations).succeeded()
    assert 0 < run.results[0].seconds < 1000


def full_disk():
    def append(self, line):
        raise OSError(28, "No space left on device")

    replace(MetricsWriter, "append", append)


def test_a_file_that_fails_costs_one_notice(tmp_path):
    run = train(f"{EIGHT} --save {tmp_path}", before=full_disk).succeeded()
    assert run.stdout.count("metrics.jsonl failed (No space left on device)") == 1
    assert run.results[0].finished


def costly_tokens():
    replace(setup, "flops_per_token", lambda *_: 2**64)


def test_pandas_reads_a_run_with_more_flops_than_64_bits_hold(tmp_path):
    pandas = pytest.importorskip("pandas")
    flags = f"{EIGHT} --save {tmp_path} --load {tmp_path}"
    train(f"{flags} --exit-interval 6", before=costly_tokens).succeeded()
    [result] = train(flags, before=costly_tokens).succeeded().results
    assert isinstance(result.flops, int) and result.flops == result.tokens * 2**64
    steps = pandas.read_json(tmp_path / "metrics.jsonl", lines=True).query("kind == 'step'")
    assert steps["flops"].iloc[-1] == pytest.approx(result.flops)
