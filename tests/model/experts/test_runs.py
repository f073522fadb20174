"""Whole runs with experts, on real ranks."""

import os
import signal
import sys
from functools import partial

import pytest
import torch

from megatron_lite.model.router import Router
from tests import strict
from tests.checkpoint.helpers import assert_same_state, at, curve, read, whole_tensor
from tests.faults import replace
from tests.kernels.helpers import count_graphs
from tests.model.experts.helpers import (
    CONTEXT,
    DEEPSEEK,
    EXPERT,
    FULL,
    LATENT,
    MIXTRAL,
    PIPELINE,
    RUNS,
    SEQUENCE,
    SHARDED,
    SHARDS,
    assert_same_curve,
    from_seed,
    slow,
    slowly,
)
from tests.models import TINY
from tests.ranks import FROM_SEED, GPT2, ROOT, assert_follows, recorded, start, train
from tests.runtime.commands import launch

LAYOUTS = [
    (1, FULL),
    (2, f"{EXPERT} 2"),
    (4, f"{EXPERT} 4"),
    (2, PIPELINE),
    (2, CONTEXT),
    (2, f"{SEQUENCE} {SHARDS} 1"),
    (2, f"{SEQUENCE} {SHARDS} 2"),
]
SHORT = "--train-iters 4 --eval-iters 0"


@pytest.mark.parametrize("name", RUNS)
def test_one_process_follows_megatron_closely(name):
    assert_follows(train(recorded(name)["flags"]), name, tolerance=2e-5)


@slow
@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize(("ranks", "flags"), LAYOUTS)
def test_a_layout_follows_megatron(name, ranks, flags):
    assert_follows(train(f"{recorded(name)['flags']} {flags}", ranks), name)


@pytest.mark.parametrize(
    ("name", "ranks", "flags"),
    [
        ("deepseek", 4, f"{SEQUENCE} {EXPERT} 2 {SHARDED} {FULL}"),
        slowly("mixtral", 8, f"{SEQUENCE} {PIPELINE} {SHARDS} 1 {EXPERT} 2 {SHARDED}"),
        slowly(
            "qwen3_moe",
            4,
            f"{CONTEXT} {EXPERT} 2 {PIPELINE} --num-layers-per-virtual-pipeline-stage 1",
        ),
    ],
)
def test_a_layout_keeps_the_rules_of_nccl(name, ranks, flags):
    flags += " --exit-interval 5 --check-weight-hash-across-dp-replicas-interval 5"
    run = train(f"{recorded(name)['flags']} {flags}", ranks, before=strict.install)
    assert_follows(run, name, steps=range(1, 6))
    strict.assert_keeps_order(run)


@slow
@pytest.mark.parametrize(
    ("name", "ranks", "flags", "kinds"),
    [("mixtral", 1, "", 1), ("qwen3_moe", 1, FULL, 1), ("deepseek", 2, f"{EXPERT} 2", 2)],
)
def test_no_routing_takes_a_graph_of_its_own(name, ranks, flags, kinds):
    run = train(f"{recorded(name)['flags']} {flags}", ranks, compiled=True, before=count_graphs)
    assert_follows(run, name)
    assert run.stayed_compiled
    assert run.results == [kinds] * ranks


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [(1, "--bf16"), slowly(2, f"--fp16 --loss-scale 1024 {EXPERT} 2 {SHARDED}")],
)
def test_half_precision_stays_near_megatron(ranks, flags):
    run = train(f"{DEEPSEEK} {flags} --exit-interval 5", ranks).succeeded()
    expected = {step["iteration"]: step["lm_loss"] for step in recorded("deepseek")["steps"][:5]}
    assert run.losses == pytest.approx(expected, abs=0.05)


@slow
@pytest.mark.parametrize(
    "flags",
    ["--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2", f"{SEQUENCE} {CONTEXT}"],
)
def test_latent_attention_and_prediction_with_dropout_give_one_curve(flags):
    model = f"""{FROM_SEED} {SHORT} {LATENT} --q-lora-rank 8 --qk-layernorm --mtp-num-layers 1
        --position-embedding-type rope --rotary-scaling-factor 4 --mscale-all-dim 1
        --hidden-dropout 0.2 --attention-dropout 0.2 --reset-attention-mask"""
    assert_same_curve(train(f"{model} {flags}", 4), train(model), ["lm loss", "mtp_1 loss"])


RECIPE = """
from megatron_lite.api import Norm, ParameterGroup, Recipe, UpdateRule

class Normalised(UpdateRule):
    needs_whole_matrices = True

    def update(self, weight, gradient, state, lr, weight_decay, step):
        assert weight.dim() == 2
        weight -= lr * gradient / (gradient.norm() + 1e-3)

group = ParameterGroup("*.experts.*", role="matrix", rule=Normalised())
recipe = Recipe(norm=lambda layer: Norm(layer), parameter_groups=[group])
"""


@slow
@pytest.mark.parametrize("shards", [1, 2])
def test_a_recipe_goes_with_experts_and_steps_each_as_a_matrix(tmp_path, shards):
    (tmp_path / "idea.py").write_text(RECIPE)
    flags = f"{from_seed(DEEPSEEK)} {SHORT} --mtp-num-layers 1 --recipe {tmp_path}/idea.py"
    spread = train(f"{flags} {SEQUENCE} {EXPERT} 2 {SHARDS} {shards} {SHARDED}", 4)
    assert_same_curve(spread, train(flags), ["lm loss", "seq_load_balancing_loss"])


def test_a_frozen_router_keeps_its_bias_and_a_recipes_metric_its_own_label(tmp_path):
    (tmp_path / "idea.py").write_text(
        "from megatron_lite.api import Recipe\n"
        "recipe = Recipe(after_block=lambda x, context: context.log_metric('z_loss', 0 * x + 100))"
    )
    flags = f"""{TINY} --num-experts 4 --moe-router-score-function sigmoid --moe-z-loss-coeff 0.1
        --moe-router-enable-expert-bias --freeze blocks.1.* --recipe {tmp_path}/idea.py"""
    run = train(f"{flags} --save {tmp_path}/run").succeeded()
    assert " z_loss: 1.9" in run.stdout and " z_loss: 1.000000E+02" in run.stdout
    biases = (f"blocks.{n}.mlp.router.expert_bias" for n in (0, 1))
    assert [bool(whole_tensor(read(tmp_path / "run", 4), x).any()) for x in biases] == [True, False]


def test_a_recipe_that_leaves_no_experts_is_refused():
    flags = f"{TINY} --num-experts 4 --recipe {ROOT}/examples/recipes/geglu.py --dry-run"
    train(flags).refused("replaces all that --num-experts builds")


def test_a_run_saved_at_expert_size_4_resumes_on_one_process(tmp_path):
    train(f"{DEEPSEEK} {at(tmp_path)} {EXPERT} 4 --exit-interval 3", 4).succeeded()
    assert_follows(train(f"{DEEPSEEK} {at(tmp_path)}"), "deepseek", steps=range(4, 21))


@slow
def test_killed_and_resumed_it_is_the_unbroken_run_with_its_biases(tmp_path):
    flags = f"{DEEPSEEK} {EXPERT} 4 {SHARDED} --train-iters 12 --eval-iters 0 --save-interval 2"
    train(f"{flags} {at(tmp_path / 'unbroken')}", 4).succeeded()
    job = start(f"{flags} {at(tmp_path / 'broken')}", 4)
    job.wait_for(r"iteration +5/")
    for process in job.processes:
        os.kill(process.pid, signal.SIGKILL)
    job.wait()
    assert "resumed at" in train(f"{flags} {at(tmp_path / 'broken')}", 4).succeeded().stdout
    assert_same_state(read(tmp_path / "broken", 12), read(tmp_path / "unbroken", 12))
    name = "blocks.2.mlp.router.expert_bias"
    biases = [whole_tensor(read(tmp_path / "broken", n), name) for n in (2, 12)]
    assert not torch.equal(*biases)


def _send_all_to(expert):
    def choose(router, scores):
        return scores.new_full((len(scores), 1), expert, dtype=torch.int64)

    replace(Router, "_top_k", choose)


@pytest.mark.parametrize(
    ("ranks", "flags", "compiled"),
    [(2, f"{EXPERT} 2", False), slowly(2, f"{EXPERT} 2 --bf16", True)],
)
def test_all_tokens_to_one_expert_is_warned_of_and_the_rest_only_decay(
    tmp_path, ranks, flags, compiled
):
    model = f"""{TINY} --num-experts 4 --moe-router-topk 1 --moe-router-pre-softmax --train-iters 21
        --global-batch-size 4 --moe-aux-loss-coeff 0.01 --weight-decay 0.1 --disable-bias-linear"""
    run = train(
        f"{model} {flags} --save {tmp_path}",
        ranks,
        before=partial(_send_all_to, 3),
        compiled=compiled,
    )
    assert run.succeeded().stdout.count("routing has collapsed in layer 0, 1:") == 1
    assert set(run.figures("busiest expert's load").values()) == {4.0}
    assert len(run.figures("grad norm")) == 21 and run.losses[21] < run.losses[1]
    saved, name = read(tmp_path, 21), "blocks.1.mlp.experts.up.weight"
    moments = whole_tensor(saved, name, saved.manifest.tensors[name]["states"][1])
    assert moments.flatten(1).any(1).tolist() == [False, False, False, True]
    assert whole_tensor(saved, name).isfinite().all()


def test_the_log_averages_router_losses_and_each_layer_has_its_chart(tmp_path):
    flags = f"{MIXTRAL} --log-interval 5 --exit-interval 10 --moe-per-layer-logging"
    run = train(f"{flags} --tensorboard-dir {tmp_path}").succeeded()
    expected = [step["z_loss"] for step in recorded("mixtral")["steps"]]
    assert run.figures("z_loss")[10] == pytest.approx(sum(expected[5:10]) / 5, abs=1e-4)
    assert [x for _, x in curve(tmp_path, "z_loss")] == pytest.approx(expected[:10], abs=1e-4)
    by_layer = [curve(tmp_path, f"moe/z_loss_layer_{n}")[0][1] for n in range(4)]
    assert sum(by_layer) / 4 == pytest.approx(expected[0], abs=1e-4) and len(set(by_layer)) == 4
    assert all(1 < load < 4 for _, load in curve(tmp_path, "moe/load_layer_3"))
    assert "collapsed" not in run.stdout


UPCYCLING = "--num-experts 4 --moe-use-upcycling"


def test_an_upcycled_hub_model_starts_at_the_dense_loss():
    run = train(f"{GPT2} {UPCYCLING} --exit-interval 2 {EXPERT} 2", 2).succeeded()
    first, second = (step["lm_loss"] for step in recorded("gpt2")["steps"][:2])
    assert run.losses[1] == pytest.approx(first, abs=2e-5) and run.losses[2] < second + 0.05


def test_upcycling_cuts_a_checkpoints_mlps_and_the_same_command_goes_on(tmp_path):
    flags = f"{TINY} --swiglu --ffn-hidden-size 48 --lr 0 --train-iters 2"
    train(f"{flags} --save {tmp_path}/dense").succeeded()
    flags += f" {UPCYCLING} --moe-ffn-hidden-size 24 --moe-layer-freq [0,1] --exit-interval 1"
    for step in (1, 2):
        run = train(f"{flags} --load {tmp_path}/dense --save {tmp_path}/moe").succeeded()
        assert list(run.losses) == [step]
    dense, sparse = (partial(whole_tensor, read(tmp_path / each, 2)) for each in ("dense", "moe"))
    assert torch.equal(sparse("blocks.0.mlp.up.weight"), dense("blocks.0.mlp.up.weight"))
    up, down = (dense(f"blocks.1.mlp.{name}.weight") * 2 ** (1 / 3) for name in ("up", "down"))
    assert sparse("blocks.1.mlp.experts.up.weight")[3].allclose(torch.cat([up[24:48], up[72:]]))
    assert sparse("blocks.1.mlp.experts.down.weight")[2].allclose(down[:, :24])
    router = sparse("blocks.1.mlp.router.weight")
    assert torch.equal(router[0], router[1]) and not torch.equal(router[1], router[2])
    again = f"{flags} --load {tmp_path}/moe --save {tmp_path}/other"
    train(again).refused("--moe-use-upcycling needs", "a dense model")


@slow
def test_the_example_runs_a_trial_with_nothing_set():
    run = launch(f"bash {ROOT}/examples/pretrain_moe.sh", PYTHON=sys.executable)
    losses = list(run.succeeded().losses.values())
    assert "expert 2" in run.stdout and losses[-1] < losses[0] - 1
