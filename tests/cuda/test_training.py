"""The real commands on the CUDA path. No value is computed, so these show only that each runs."""

import math
import os
import re
import shutil
import sys
import tempfile

import pytest
import torch
import torch.distributed as dist

import pretrain_gpt
from megatron_lite.training.evaluation import LossProbe
from megatron_lite.training.guards.inspector import StepInspector
from tests.cuda import lone_rank
from tests.cuda.helpers import (
    CONTEXT,
    EAGER,
    FULL,
    INTERLEAVED,
    LLAMA,
    MASKED,
    PIPELINE,
    SEQUENCE,
    SHARDED,
    SMALL,
    TENSOR,
    at_each_step,
    on_the_gpu,
    train,
)
from tests.faults import replace
from tests.ranks import ROOT, Job
from tests.runtime.commands import OPEN_MPI, PYTHON, TORCHRUN, launch

CLUSTER = ROOT / "tests/launchers/cluster.sh"
GROUPED = f"{LLAMA} --num-query-groups 2 --qk-layernorm"
either_mode = pytest.mark.parametrize("mode", [EAGER, ""], ids=["eager", "compiled"])


@either_mode
@pytest.mark.parametrize(
    ("flags", "kernel"),
    [
        ("", "efficient"),
        ("--bf16", "flash"),
        (f"--fp16 {MASKED} --reset-position-ids --eod-mask-loss {FULL}", "flash"),
        (f"{GROUPED} {MASKED}", "efficient"),
        (f"--bf16 {GROUPED} --kv-channels 20 --apply-layernorm-1p --deterministic-mode", "flash"),
    ],
    ids=["fp32", "bf16", "fp16, masked", "fp32, masked", "bf16, odd heads"],
)
def test_each_precision_trains(flags, kernel, mode):
    assert f"{kernel} attention" in train(f"{SMALL} {flags} {mode}").stdout


def test_documents_with_dropout_in_fp32_fall_back_on_tiles():
    assert "blocked attention" in train(f"{SMALL} {MASKED} {EAGER}").stdout


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (2, f"{EAGER} --grad-reduce-in-bf16"),
        (2, f"{EAGER} {TENSOR} 2"),
        (2, f"{EAGER} {SEQUENCE}"),
        (2, f"{EAGER} {CONTEXT} 2 {MASKED}"),
        (4, f"{EAGER} {INTERLEAVED} {SHARDED} --no-overlap"),
        (2, f"{EAGER} {SEQUENCE} --distributed-backend gloo"),
        (2, f"{SHARDED} --log-straggler --log-throughput --log-memory-to-tensorboard"),
        (2, INTERLEAVED),
    ],
)
def test_each_kind_of_parallelism_trains(ranks, flags):
    assert list(train(f"{SMALL} --bf16 {flags}", ranks).losses) == [1, 2, 3]


@pytest.mark.parametrize(
    "flags", [f"{TENSOR} 2", f"{SEQUENCE} {CONTEXT} 2 {PIPELINE} 2 {MASKED} {FULL}"]
)
def test_one_rank_of_sixteen_compiles_its_collectives(flags):
    on_the_gpu(Job(1, _be_rank_9, f"{SMALL} --bf16 {SHARDED} {flags}").wait(900))


def _be_rank_9(flags):
    lone_rank.pretrain(flags, 9, 16)


def test_a_run_is_saved_resumed_on_another_layout_and_used(tmp_path):
    flags = f"{SMALL} --bf16 {EAGER} --save {tmp_path} --load {tmp_path} --async-save"
    assert list(train(f"{flags} {SHARDED} --exit-interval 2", 2).losses) == [1, 2]
    assert list(train(f"{flags} {SEQUENCE}", 2).losses) == [3]
    (tmp_path / "text").write_text("1 2 3 4 5")
    tool = f"{PYTHON} {ROOT}/tools/{{}}.py --load {tmp_path} --device cuda --dtype bf16".format
    text = launch(f"{tool('generate')} --prompt '1 2' --max-new-tokens 5").succeeded().stdout
    assert len(text.split()) == 2 + 5
    assert "tokens" in launch(f"{tool('evaluate')} --input {tmp_path}/text").succeeded().stdout


def _diverge_once():
    """No value is real, so the third step is declared bad, twice, and so are its weights."""
    verdicts = iter([False, False, False, False, True, True])
    replace(StepInspector, "_is_bad", lambda *_: next(verdicts, False))
    replace(LossProbe, "loss_on_batch", lambda *_: math.inf)
    return at_each_step(torch.cuda.memory_allocated)


def test_a_step_is_repeated_and_a_rollback_frees_the_old_model(tmp_path):
    flags = f"{SMALL} --bf16 {EAGER} {SHARDED} --save {tmp_path} --save-interval 1 --async-save"
    run = train(
        f"{flags} --rollback-on-spike --rerun-mode validate_results", 2, before=_diverge_once
    )
    assert "the same in a repeat" in run.stdout and "going on from iteration 1" in run.stdout
    assert all(len(held) == 3 and held[2] <= 1.01 * held[1] for held in run.results)


@pytest.mark.parametrize("tensor", [1, 2])
def test_a_users_own_model_trains(tensor):
    flags = f"--data-path a_text_document --vocab-size 384 --steps 11 --tensor {tensor}"
    run = launch(f"{TORCHRUN} --standalone --nproc-per-node 2 {ROOT}/examples/own_model.py {flags}")
    assert "step 10: loss 0.0000" in run.succeeded().stdout  # as all on the simulated device reads


@pytest.mark.parametrize(
    "launcher",
    [
        f"{TORCHRUN} --standalone --nproc-per-node 2",
        f"mpirun.mpich -n 2 {PYTHON}",
        f"{OPEN_MPI} -n 2 {PYTHON}",
    ],
    ids=["torchrun", "mpich", "openmpi"],
)
def test_each_launcher_trains(launcher):
    if not shutil.which(program := launcher.split()[0]):
        pytest.skip(f"{program} is not installed")
    run = on_the_gpu(launch(f"{launcher} {ROOT}/pretrain_gpt.py {SMALL} --bf16 {EAGER} {SHARDED}"))
    assert "layout: 2 ranks" in run.stdout


@pytest.mark.skipif(os.geteuid() or not shutil.which("srun"), reason="needs root and Slurm")
def test_srun_trains_on_two_nodes_that_each_use_one_gpu():
    cluster = f"unshare --net --uts --mount --pid --fork --kill-child --mount-proc bash {CLUSTER}"
    step = f"srun -N 2 {PYTHON} {ROOT}/pretrain_gpt.py {SMALL} --bf16 {EAGER} {SHARDED}"
    with tempfile.TemporaryDirectory() as folder:
        assert (
            "layout: 2 ranks" in on_the_gpu(launch(f"{cluster} {step}", TEST_CLUSTER=folder)).stdout
        )


def _as_a_task_on_a_partly_used_node(flags):
    rank, size = os.environ.pop("RANK"), os.environ.pop("WORLD_SIZE")
    del os.environ["LOCAL_RANK"], os.environ["LOCAL_WORLD_SIZE"]
    task = {"STEP_ID": "0", "PROCID": rank, "STEP_NUM_TASKS": size, "LOCALID": str(int(rank) + 4)}
    os.environ.update({f"SLURM_{name}": value for name, value in task.items()})
    pretrain_gpt.main(flags.split())
    os.environ["RANK"] = rank
    return torch.cuda.current_device()


def _as_a_caller_that_chose_its_gpu(flags):
    rank = int(os.environ.pop("LOCAL_RANK"))
    torch.cuda.set_device(rank + 4)
    dist.init_process_group("gloo")
    pretrain_gpt.main(flags.split())
    return torch.cuda.current_device()


@pytest.mark.parametrize(
    "start", [_as_a_task_on_a_partly_used_node, _as_a_caller_that_chose_its_gpu]
)
def test_a_ranks_gpu_need_not_follow_from_its_rank(start):
    assert on_the_gpu(Job(2, start, f"{SMALL} {EAGER} {SHARDED}").wait()).results == [4, 5]


def test_the_700m_recipe_runs_its_trial_compiled_with_no_cxx_compiler(tmp_path):
    variables = {"CXX": "/no/such/compiler", "TORCHINDUCTOR_CACHE_DIR": tmp_path}
    trial = f"bash {ROOT}/examples/pretrain_gpt_700m.sh"
    run = on_the_gpu(launch(trial, PYTHON=sys.executable, **variables))
    assert re.search("float16; flash attention; compiled", run.stdout)
    assert list(run.losses) == [1, 2, 3] and "CUDA graphs: captured" in run.stdout
    assert list(tmp_path.rglob("*.cubin")) and not list(tmp_path.rglob("*.cpp"))
