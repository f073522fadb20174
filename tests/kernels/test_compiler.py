import os
import subprocess
import sys
from functools import partial

import pytest

from tests.kernels.helpers import count_graphs
from tests.ranks import FROM_SEED, GPT2, REFERENCE, ROOT, Run, assert_follows, recorded, train


def test_a_compiled_run_follows_megatron_with_one_graph_for_all_layers_steps_and_documents():
    run = train(recorded("gpt2_packed")["flags"], compiled=True, before=count_graphs)
    assert_follows(run, "gpt2_packed", tolerance=2e-5)
    assert run.stayed_compiled
    assert run.results == [1]


@pytest.mark.slow
def test_torchrun_with_compiled_tensor_sequence_and_pipeline_parallelism_follows_megatron():
    launcher = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc_per_node 4"
    layout = "--tensor-model-parallel-size 2 --sequence-parallel --pipeline-model-parallel-size 2"
    flags = f"{GPT2} {layout} --device cpu --no-save --force-compile".split()
    command = [sys.executable, *launcher.split(), ROOT / "pretrain_gpt.py", *flags]
    done = subprocess.run(command, cwd=REFERENCE, capture_output=True, text=True, timeout=600)
    assert_follows(Run(done.stdout, done.stderr, [done.returncode], []), "gpt2")
    assert "without compilation" not in done.stdout + done.stderr


def test_compiled_dropout_and_recomputation_give_the_eager_curve():
    flags = (
        f"{FROM_SEED} --train-iters 4 --eval-iters 0 --hidden-dropout 0.2 --attention-dropout 0.2"
    )
    compiled = train(f"{flags} --recompute-granularity full", compiled=True).succeeded()
    assert compiled.losses == pytest.approx(train(flags).succeeded().losses, abs=2e-5)


def _lose_the_compiler():
    import torch._inductor.config

    torch._inductor.config.cpp.cxx = (None, "/no/such/compiler")


def test_with_no_compiler_it_says_so_once_and_runs_eagerly(tmp_path):
    environment = {"TORCHINDUCTOR_CACHE_DIR": tmp_path}
    run = train(GPT2, compiled=True, before=_lose_the_compiler, environment=environment)
    assert_follows(run, "gpt2")
    assert run.stdout.count("running without compilation") == 1
    assert "Traceback" not in run.stderr


def _lose_the_compiler_on_rank_1(cache):
    if os.environ["RANK"] == "1":
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
        _lose_the_compiler()


@pytest.mark.slow
def test_a_rank_that_alone_has_no_compiler_says_so_and_keeps_its_weights_equal(tmp_path):
    flags = (
        f"{GPT2} --tensor-model-parallel-size 2 --check-weight-hash-across-dp-replicas-interval 5"
    )
    run = train(flags, 2, compiled=True, before=partial(_lose_the_compiler_on_rank_1, tmp_path))
    assert_follows(run, "gpt2")
    assert "without compilation" not in run.stdout
    assert run.stderr.count("notice: rank 1: running without compilation") == 1
