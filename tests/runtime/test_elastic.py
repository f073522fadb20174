"""One start of an elastic job, on real ranks. test_elastic_hosts.py has torchrun's restarts."""

import json
import os
import re
import signal
import sys
from functools import partial

import pytest

from megatron_lite.checkpoint import save
from megatron_lite.runtime import spares, supervisor
from megatron_lite.runtime.job import Job
from tests.faults import at_batch, inject, mistake, plant, replace
from tests.ranks import FROM_SEED, GPT2, ROOT, assert_follows, free_port, recorded, start, train
from tests.runtime.commands import PYTHON, TORCHRUN, as_elastic, launch

FIND = "import os; from megatron_lite.runtime.job import Job; print(Job.find(os.environ))"


def elastic(flags, ranks, most=4, **options):
    """Start a job with one rank on each node."""
    return start(flags, ranks, environment=as_elastic(ranks, most), **options)


@pytest.fixture
def places(tmp_path):
    return f"--data-cache-path {tmp_path}/cache --save {tmp_path}/run"


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, 32),
        ({"PET_NNODES": "2"}, None),
        ({"PET_NNODES": "2:2"}, None),
        ({"PET_RDZV_BACKEND": "static"}, None),
    ],
)
def test_only_a_range_of_nodes_on_a_dynamic_rendezvous_is_elastic(changes, expected):
    job = Job.find({"RANK": "9", "WORLD_SIZE": "16", **as_elastic(2, 4), **changes})
    assert job.full_world_size == expected
    assert job.may_be_restarted == (expected is not None)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--nnodes 1:3 --rdzv-backend c10d", 6),
        ("--nnodes 1 --nnode=2:5 --rdzv_backend=c10d", 10),
        ("--nnodes 1 --rdzv-backend c10d", None),
        ("--max-restarts 3", 8),
    ],
)
def test_the_command_line_of_an_ancestor_overrules_the_variables(options, expected):
    # The outer shell stands for torchrun, and the inner one for a script of the user's.
    command = f"""sh -c 'sh -c "$SCRIPT"; exit' torchrun {options}"""
    script = f"{PYTHON} -c '{FIND}'; exit"
    run = launch(command, cwd=ROOT, SCRIPT=script, RANK=0, WORLD_SIZE=2, **as_elastic(1, 4))
    assert f"full_world_size={expected})" in run.succeeded().stdout


@pytest.mark.slow
def test_a_torchrun_that_no_node_could_join_is_refused_with_the_remedy(places):
    rendezvous = f"--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{free_port()}"
    options = f"--nnodes 1:2 {rendezvous} --local-addr 127.0.0.1 --rdzv-conf last_call_timeout=1"
    run = launch(f"{TORCHRUN} {options} {ROOT}/pretrain_gpt.py {GPT2} {places}")
    assert run.codes == [1]
    assert re.search("^error: .* set TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", run.stderr, re.M)


def test_three_ranks_meet_the_reference_run_whose_batch_is_eight(places):
    run = elastic(f"{GPT2} {places} --use-distributed-optimizer --exit-interval 10", 3).wait()
    assert_follows(run, "gpt2", steps=range(1, 11))
    assert (
        "elastic job: training on 3 of 4 ranks; the global batch stays 8, in microbatches of 1; "
        "padding with no weight fills it up to 9\n"
    ) in run.stdout


def test_a_job_that_is_not_elastic_is_still_refused_that_batch(places):
    train(f"{GPT2} {places}", 3).refused("--global-batch-size 8", "x 3 data ranks")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "microbatch"), [("mixtral", 2), ("deepseek", 1)])
def test_padding_moves_neither_the_experts_losses_nor_their_biases(name, microbatch, places):
    run = elastic(f"{recorded(name)['flags']} {places}", 3).wait()
    assert_follows(run, name)
    assert f"in microbatches of {microbatch}; padding" in run.stdout


@pytest.mark.slow
def test_the_global_balancing_loss_counts_no_token_of_the_padding(tmp_path):
    flags = f"{FROM_SEED} --num-experts 4 --disable-bias-linear --micro-batch-size 4"
    flags += " --moe-router-load-balancing-type global_aux_loss --moe-aux-loss-coeff 1"
    flags += f" --train-iters 4 --data-cache-path {tmp_path}"
    unpadded = train(flags, 2).succeeded()
    padded = elastic(f"{flags} --save {tmp_path}/run", 3).wait().succeeded()
    assert "fills it up to 12" in padded.stdout
    assert padded.losses == pytest.approx(unpadded.losses, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("extra", "ranks"),
    [
        ("--mtp-num-layers 1 --z-loss-coeff 0.01 --hidden-dropout 0.1 --reset-attention-mask", 3),
        ("--mtp-num-layers 1 --mtp-loss-mean microbatch --qk-clip --qk-clip-threshold 0.01", 3),
        ("--rampup-batch-size 2 2 12 --use-megatron-fsdp", 3),
        ("--optimizer muon --muon-fp32-matmul-prec high", 3),
        ("--pipeline-model-parallel-size 2 --global-batch-size 5 --micro-batch-size 1", 4),
    ],
)
def test_every_figure_of_a_padded_step_is_that_of_one_process(extra, ranks, tmp_path):
    flags = f"{FROM_SEED} --position-embedding-type rope --train-iters 6 --log-layers {extra}"
    flags += f" --data-cache-path {tmp_path}"
    train(f"{flags} --pipeline-model-parallel-size 1 --save {tmp_path}/one").succeeded()
    run = elastic(f"{flags} --save {tmp_path}/padded", ranks).wait().succeeded()
    assert "padding" in run.stdout

    def figures(name):
        lines = map(json.loads, (tmp_path / name / "metrics.jsonl").read_text().splitlines())
        return {
            (number, key): value
            for number, line in enumerate(lines)
            for key, value in line.items()
            if re.search("loss|norm|rms|logit|samples", key) and isinstance(value, int | float)
        }

    assert len(figures("one")) > 100
    assert figures("padded") == pytest.approx(figures("one"), rel=1e-3, abs=1e-5)


@pytest.mark.slow
def test_the_same_command_keeps_an_unstated_batch_and_the_cyclic_order_on_any_ranks(tmp_path):
    flags = FROM_SEED.replace("--global-batch-size 8 ", "")
    flags += f" --dataloader-type cyclic --train-iters 5 --data-cache-path {tmp_path}"
    unbroken = train(flags, 3).succeeded()

    flags += f" --save {tmp_path}/run --exit-interval 2"
    runs = [elastic(flags, ranks, most=3).wait().succeeded() for ranks in (2, 1, 3)]
    losses = runs[0].losses | runs[1].losses | runs[2].losses
    assert [list(run.losses) for run in runs] == [[1, 2], [3, 4], [5]]
    assert losses == pytest.approx(unbroken.losses, abs=1e-5)
    assert runs[2].evaluations == pytest.approx(unbroken.evaluations, abs=1e-5)


def test_a_spare_rank_waits_for_the_job_and_succeeds_with_it(places):
    run = elastic(f"{GPT2} {places} --tensor-model-parallel-size 2 --exit-interval 3", 3).wait()
    assert_follows(run, "gpt2", steps=range(1, 4))
    assert "a replica of the model takes 2 ranks, which leaves 1 spare\n" in run.stdout


@pytest.mark.slow
def test_a_spare_rank_fails_with_the_job_and_adds_no_message(places):
    flags = f"{GPT2} {places} --tensor-model-parallel-size 2"
    elastic(flags, 3, before=partial(plant, mistake, 1)).wait(90).refused("the disk is on fire")


@pytest.mark.slow
def test_too_few_ranks_for_the_parallel_sizes_lower_them(places):
    layout = "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2"
    run = elastic(f"{GPT2} {places} {layout} --exit-interval 3", 3).wait()
    assert_follows(run, "gpt2", steps=range(1, 4))
    assert "layout: 2 ranks = tensor 2 x context 1 x pipeline 1 x data 1" in run.stdout


def terminate_rank_1():
    if os.environ["RANK"] == "1":
        at_batch(2, partial(signal.raise_signal, signal.SIGTERM))


@pytest.mark.parametrize(
    "extra", [pytest.param("", marks=pytest.mark.slow), "--exit-signal-handler"]
)
def test_sigterm_on_one_node_saves_and_no_rank_reports_success(extra, places):
    flags = f"{GPT2} {places} --tensor-model-parallel-size 2 {extra}"
    run = elastic(flags, 3, before=terminate_rank_1).wait(90)
    assert run.codes == [-signal.SIGTERM] * 3
    assert "iteration 2 is safe" in run.stdout


def signal_every_rank():
    """Raise SIGUSR1 on the working ranks within a step, and on the spare as it begins to wait."""
    send = partial(signal.raise_signal, signal.SIGUSR1)
    at_batch(2, send)
    inject(spares, "_wait_for_ending", before=lambda *_: send())


@pytest.mark.slow
def test_a_spare_rank_outlives_the_exit_signal_and_succeeds_with_the_job(places):
    flags = f"{GPT2} {places} --tensor-model-parallel-size 2"
    flags += " --exit-signal-handler --exit-signal SIGUSR1"
    run = elastic(flags, 3, before=signal_every_rank).wait(90).succeeded()
    assert "iteration 2 is safe" in run.stdout


def vanish(rank, when):
    """Freeze a rank, whose sockets then stay open and silent, as those of a lost node do."""
    replace(supervisor, "SHORTEST_SILENCE_SECONDS", 2.0)
    replace(supervisor, "GRACE_SECONDS", 1.0)
    if os.environ["RANK"] != str(rank):
        return

    def freeze(*_):
        signal.raise_signal(signal.SIGSTOP)

    if when == "step":
        at_batch(2, freeze)
    else:
        inject(save.Saver, "_write_files", before=freeze)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "when", "extra"), [(1, "step", ""), (0, "save", ""), (2, "save", "--async-save")]
)
def test_the_others_give_up_a_silent_rank_long_before_the_timeout(rank, when, extra, places):
    flags = f"{GPT2} {places} --save-interval 2 --distributed-timeout-minutes 2 {extra}"
    job = elastic(flags, 3, before=partial(vanish, rank, when))
    survivors = [process for number, process in enumerate(job.processes) if number != rank]
    for process in survivors:
        process.join(45)
    codes = [process.exitcode for process in survivors]
    job.processes[rank].kill()
    job.wait().refused(f"rank {rank} on", "does not answer")
    assert codes == [1, 1]
